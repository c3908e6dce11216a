add_library(latenta STATIC
  core/instruction_sets.cpp
  core/matmul.cpp
  core/overlap.cpp
  core/runtime.cpp
  core/tensor.cpp
  cpu/attention/attention_plan.cpp
  cpu/matmul/gemm_plan.cpp
  cpu/matmul/step_weights.cpp
  cpu/probe.cpp
  cpu/threads/team.cpp
  cuda/tiles.cpp
  format/cache.cpp
  format/check.cpp
  format/entries.cpp
  format/key_set.cpp
  format/row_format.cpp
  layer/compressed/check.cpp
  layer/compressed/run.cpp
  layer/compressed/stages.cpp
  layer/mla/attend.cpp
  layer/mla/check.cpp
  layer/mla/plan.cpp
  layer/mla/prepare.cpp
  layer/mla/rotate.cpp
  layer/mla/run.cpp
  layer/plain/decoder.cpp
  layer/plain/mlp.cpp
  ops/attention.cpp
  ops/bmm_transpose.cpp
  ops/cache.cpp
  ops/checks/attention.cpp
  ops/checks/cache_pool.cpp
  ops/checks/check.cpp
  ops/checks/host_indices.cpp
  ops/checks/projection_check.cpp
  ops/compress.cpp
  ops/decode_step.cpp
  ops/index_scores.cpp
  ops/merge_states.cpp
  ops/mla_preprocess.cpp
  ops/mrope.cpp
  ops/pack_weight.cpp
  ops/project.cpp
  ops/topk_indices.cpp
  samples/attention.cpp
  samples/layers.cpp
  samples/products.cpp
  samples/rows.cpp
  samples/sample.cpp
  samples/self_check.cpp)
add_library(latenta::latenta ALIAS latenta)

# These small files would each spend most of their time on the same headers.
set_target_properties(latenta PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
get_target_property(sources latenta SOURCES)
foreach(source IN LISTS sources)
  if(source MATCHES "^(samples|cpu|format|ops|layer/compressed|layer/plain|layer)")
    string(MAKE_C_IDENTIFIER ${CMAKE_MATCH_1} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endif()
endforeach()

# It fills and compares tensors element by element, also in a build that is not optimised.
set_source_files_properties(samples/sample.cpp PROPERTIES COMPILE_OPTIONS -O2)

target_compile_features(latenta PUBLIC cxx_std_20)
target_include_directories(latenta
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE .)
target_compile_options(latenta PRIVATE ${LATENTA_WARNINGS} -fno-fast-math)
target_compile_definitions(latenta PRIVATE
  LATENTA_VERSION="${PROJECT_VERSION}"
  LATENTA_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
if(LATENTA_OPENMP)
  target_sources(latenta PRIVATE cpu/threads/openmp.cpp)
  target_link_libraries(latenta PRIVATE OpenMP::OpenMP_CXX)
else()
  target_sources(latenta PRIVATE cpu/threads/no_openmp.cpp)
endif()

if(LATENTA_HAS_CUDA)
  set(hopper ${LATENTA_CUDA_SOURCES})
  list(FILTER hopper INCLUDE REGEX /src/cuda/hopper/)
  add_library(latenta_hopper OBJECT ${hopper})
  set_target_properties(latenta_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
  target_include_directories(latenta_hopper PRIVATE . ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(latenta_hopper PRIVATE ${LATENTA_HOPPER_FLAGS})

  set(others ${LATENTA_CUDA_SOURCES})
  list(REMOVE_ITEM others ${hopper})
  add_library(latenta_cuda OBJECT ${others})
  target_include_directories(latenta_cuda PRIVATE . ${PROJECT_SOURCE_DIR}/include)
  target_compile_definitions(latenta_cuda PRIVATE
    LATENTA_CUDA_ARCHITECTURES="${LATENTA_CUDA_ARCHITECTURES}")
  target_compile_options(latenta_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:${LATENTA_NVCC_FLAGS}>"
    "$<$<COMPILE_LANGUAGE:CXX>:${LATENTA_WARNINGS}>")
  target_link_libraries(latenta_cuda PRIVATE CUDA::cudart_static)
  target_sources(latenta PRIVATE $<TARGET_OBJECTS:latenta_cuda> $<TARGET_OBJECTS:latenta_hopper>)
  # The static runtime opens the driver at its first use, so the library also loads without one.
  target_link_libraries(latenta PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
else()
  target_sources(latenta PRIVATE cuda/absent.cpp)
endif()

# The C API is in the static library too. The shared library links the same objects.
add_library(latenta_c_api OBJECT api/c_api.cpp)
target_include_directories(latenta_c_api PRIVATE . ${PROJECT_SOURCE_DIR}/include)
target_compile_options(latenta_c_api PRIVATE ${LATENTA_WARNINGS} -fno-fast-math)
target_sources(latenta PRIVATE $<TARGET_OBJECTS:latenta_c_api>)

add_library(latenta_c SHARED $<TARGET_OBJECTS:latenta_c_api>)
add_library(latenta::c ALIAS latenta_c)
target_include_directories(latenta_c
  INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
            $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(latenta_c PRIVATE latenta)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
target_link_options(latenta_c PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--version-script=${exports}>)
set_target_properties(latenta_c PROPERTIES
  OUTPUT_NAME latenta EXPORT_NAME c LINKER_LANGUAGE CXX LINK_DEPENDS ${exports})
if(NOT SKBUILD) # A wheel cannot hold symbolic links, so each further name would be a copy.
  set_target_properties(latenta_c PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
endif()

# The macros that choose each instruction set's code, and its compiler flags.
set(avx2_macros LATENTA_AVX2)
set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_macros LATENTA_AVX512)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(avx512_vnni_macros ${avx512_macros} LATENTA_INTEGER_DOT)
set(avx512_vnni_flags ${avx512_flags} -mavx512vnni)
set(avx512_bf16_macros ${avx512_vnni_macros} LATENTA_BFLOAT16_DOT)
set(avx512_bf16_flags ${avx512_vnni_flags} -mavx512bf16)
set(amx_macros ${avx512_bf16_macros} LATENTA_AMX)
set(amx_flags ${avx512_bf16_flags} -mamx-tile -mamx-bf16 -mamx-int8)
set(neon_macros LATENTA_NEON)
# GCC's first scheduler hoists a register tile's loads, and spills its sums to make room for them.
set(unscheduled $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
set(neon_flags -march=armv8.2-a+dotprod ${unscheduled})
set(neon_bf16_macros ${neon_macros} LATENTA_BFLOAT16_DOT)
set(neon_bf16_flags -march=armv8.2-a+dotprod+bf16 ${unscheduled})

# Builds the CPU kernels for one set, which runs where the function `supported` says so.
function(latenta_add_isa name supported)
  add_library(latenta_${name} OBJECT
    cpu/attention/accumulators.cpp
    cpu/attention/attention.cpp
    cpu/attention/attention_block.cpp
    cpu/attention/bias.cpp
    cpu/attention/block_scorer.cpp
    cpu/attention/integer_products.cpp
    cpu/attention/key_sources.cpp
    cpu/attention/online_softmax.cpp
    cpu/attention/scorers.cpp
    cpu/attention/streams.cpp
    cpu/attention/tile_reader.cpp
    cpu/load/part_rows.cpp
    cpu/load/quantise.cpp
    cpu/load/scaled.cpp
    cpu/load/strips.cpp
    cpu/load/tile_loader.cpp
    cpu/matmul/dots.cpp
    cpu/matmul/gemm.cpp
    cpu/matmul/gemm_step.cpp
    cpu/matmul/matrix_unit.cpp
    cpu/matmul/microkernel.cpp
    cpu/matmul/panels.cpp
    cpu/ops/attention.cpp
    cpu/ops/bmm_transpose.cpp
    cpu/ops/cache.cpp
    cpu/ops/compressed.cpp
    cpu/ops/index_scores.cpp
    cpu/ops/layer.cpp
    cpu/ops/merge_states.cpp
    cpu/ops/mla_preprocess.cpp
    cpu/ops/mlp.cpp
    cpu/ops/mrope.cpp
    cpu/ops/norm_rope.cpp
    cpu/ops/probes.cpp
    cpu/ops/project.cpp
    cpu/ops/selection.cpp
    cpu/ops/table.cpp
    cpu/ops/topk_indices.cpp)
  target_include_directories(latenta_${name} PRIVATE . ${PROJECT_SOURCE_DIR}/include)
  target_compile_definitions(latenta_${name} PRIVATE
    LATENTA_ISA=${name} LATENTA_ISA_NAME="${name}" ${${name}_macros})
  string(TOUPPER ${name} macro)
  set_property(SOURCE core/instruction_sets.cpp APPEND PROPERTY
    COMPILE_DEFINITIONS LATENTA_HAS_${macro}=${supported})
  # Each file alone would spend most of its time on the same headers.
  set_target_properties(latenta_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 6)
  # Kernels are optimised in every build type: that inlines the helpers that all sets share, of
  # which the linker would otherwise keep any one set's copy. They say where they fuse a multiply
  # and an add, so that a result's bits never depend on how a loop was unrolled.
  target_compile_options(latenta_${name} PRIVATE ${LATENTA_WARNINGS} ${ARGN}
    $<IF:$<BOOL:${LATENTA_SANITIZE}>,-O1,-O3> -fno-fast-math -fno-math-errno -ffp-contract=off)
  # These checks more than double the time to compile, and portable has them on the same source.
  if(LATENTA_SANITIZE AND NOT name STREQUAL portable)
    target_compile_options(latenta_${name} PRIVATE
      -fno-sanitize-address-use-after-scope -fno-sanitize=null,alignment,vptr,object-size)
  endif()
  target_sources(latenta PRIVATE $<TARGET_OBJECTS:latenta_${name}>)
endfunction()

latenta_add_isa(portable always)
foreach(name IN LISTS LATENTA_ISAS)
  if(NOT DEFINED ${name}_flags)
    message(FATAL_ERROR "LATENTA_ISAS must name instruction sets, got ${name}")
  endif()
  latenta_add_isa(${name} has_${name} ${${name}_flags})
endforeach()
foreach(name IN LISTS LATENTA_MODELLED_ISAS)
  latenta_add_isa(${name} always -march=native -Wno-psabi)
  target_include_directories(latenta_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests/emulation/x86)
endforeach()
