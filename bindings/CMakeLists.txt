include(${PROJECT_SOURCE_DIR}/cmake/nanobind.cmake)

nanobind_add_module(_native NOMINSIZE NB_DOMAIN latenta NB_SUPPRESS_WARNINGS NOSTRIP STABLE_ABI
  layer.cpp module.cpp operators.cpp reader.cpp resources.cpp shortcut.cpp tensor_caster.cpp)
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(_native PRIVATE ${LATENTA_WARNINGS})
target_link_libraries(_native PRIVATE latenta)
# Keeps latenta's static CUDA runtime apart from PyTorch's.
target_link_options(_native PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
install(TARGETS _native LIBRARY DESTINATION latenta)
