# A `latenta._native` whose CUDA kernels run on the host. include/ replaces the CUDA runtime and
# src/cuda/ptx.cuh; every other source is the library's own.
if(LATENTA_HAS_CUDA)
  message(FATAL_ERROR "LATENTA_EMULATION stands in for the CUDA back end, so it needs LATENTA_CUDA=OFF")
endif()
include(${PROJECT_SOURCE_DIR}/cmake/nanobind.cmake)

set(caster ${PROJECT_SOURCE_DIR}/bindings/tensor_caster.cpp)
set(bindings layer.cpp module.cpp operators.cpp reader.cpp resources.cpp shortcut.cpp)
list(TRANSFORM bindings PREPEND ${PROJECT_SOURCE_DIR}/bindings/)
nanobind_add_module(emulated NB_DOMAIN latenta NB_SUPPRESS_WARNINGS NOSTRIP NOMINSIZE
  ${LATENTA_CUDA_SOURCES}
  ${bindings}
  ${caster}
  block.cpp
  bulk_copies.cpp
  controls.cpp
  cublas.cpp
  fiber.cpp
  runtime.cpp
  tensor_cores.cpp
  warpgroups.cpp)
target_include_directories(emulated BEFORE PRIVATE
  include . ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/bindings)
target_compile_definitions(emulated PRIVATE LATENTA_CUDA_ARCHITECTURES="emulated")
# The archive's stand-in for a missing CUDA back end is never drawn: its symbols are defined here.
target_link_libraries(emulated PRIVATE latenta OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_compile_options(emulated PRIVATE ${LATENTA_WARNINGS} -Wno-unknown-pragmas -fno-strict-aliasing)

# It runs where it is built, and fmaf must be an instruction. Kernels form addresses that they
# then mask, even from an empty tensor's null.
set_source_files_properties(${LATENTA_CUDA_SOURCES} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "-O1;-march=native;-fno-math-errno;-fno-sanitize=pointer-overflow,null,object-size,vptr;$<$<CXX_COMPILER_ID:GNU>:--param=asan-stack=0>")
set_source_files_properties(${caster} PROPERTIES COMPILE_DEFINITIONS view_of=host_view_of)
# The emulator checks its own accesses, and must be fast.
set_source_files_properties(block.cpp fiber.cpp tensor_cores.cpp warpgroups.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-sanitize=all;-march=native;-Wno-psabi")
set_source_files_properties(bulk_copies.cpp cublas.cpp PROPERTIES COMPILE_OPTIONS -O2)
set_source_files_properties(${bindings} controls.cpp PROPERTIES
  COMPILE_OPTIONS "-O0;-fno-sanitize=all")
get_target_property(linked emulated LINK_LIBRARIES)
list(FILTER linked INCLUDE REGEX "^nanobind")
target_compile_options(${linked} PRIVATE -O0 -fno-sanitize=all)
