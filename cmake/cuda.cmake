# Decides whether to build the CUDA back end, and for which GPUs. Sets LATENTA_HAS_CUDA.
set(LATENTA_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if possible")
set(LATENTA_HAS_CUDA OFF)

# The tests build these too, for the host.
set(LATENTA_CUDA_SOURCES
  attention/attention.cu
  attention/attention_general.cu
  attention/coded_tiles.cu
  attention/head_tiles.cu
  attention/latent_tiles.cu
  attention/plan_and_merge.cu
  error_flag.cpp
  first_use.cpp
  gpu.cpp
  hopper/latent_attention.cu
  load/quantise.cu
  load/tile_parts.cpp
  matmul/codes_for_cublas.cu
  matmul/cublas.cpp
  matmul/gemm.cu
  matmul/gemm_general.cu
  ops/bmm_transpose.cu
  ops/cache.cu
  ops/compressed.cu
  ops/decode_step.cu
  ops/index_scores.cu
  ops/layer.cu
  ops/merge_states.cu
  ops/mla_preprocess.cu
  ops/mrope.cu
  ops/norm_rope.cu
  ops/project.cu
  ops/query_norm.cu
  ops/table.cpp
  ops/topk_indices.cu
  script.cpp
  trial_memory.cpp)
list(TRANSFORM LATENTA_CUDA_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/src/cuda/)

# Returns what keeps the toolchain from building a small kernel, or nothing. CMake cannot recover
# from a failed enable_language, so the trial runs in a process of its own.
function(latenta_try_cuda problem)
  set(folder ${PROJECT_BINARY_DIR}/CMakeFiles/cuda_trial)
  file(REMOVE_RECURSE ${folder})
  file(WRITE ${folder}/settings.cmake "")
  foreach(name CMAKE_CUDA_ARCHITECTURES CMAKE_CUDA_COMPILER CMAKE_CUDA_FLAGS
      CMAKE_CUDA_HOST_COMPILER CMAKE_CXX_COMPILER CMAKE_MAKE_PROGRAM CMAKE_PREFIX_PATH
      CMAKE_TOOLCHAIN_FILE CUDAToolkit_ROOT)
    if(${name})
      file(APPEND ${folder}/settings.cmake "set(${name} [==[${${name}}]==] CACHE STRING \"\")\n")
    endif()
  endforeach()
  execute_process(COMMAND ${CMAKE_COMMAND} -S ${PROJECT_SOURCE_DIR}/cmake/cuda_trial -B ${folder}
    -G ${CMAKE_GENERATOR} -C ${folder}/settings.cmake
    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE output)
  if(NOT failed)
    execute_process(COMMAND ${CMAKE_COMMAND} --build ${folder}
      RESULT_VARIABLE failed OUTPUT_VARIABLE output ERROR_VARIABLE output)
  endif()
  if(failed)
    string(STRIP "${output}" output)
    set(${problem} "its toolchain could not build CUDA:\n${output}" PARENT_SCOPE)
  endif()
endfunction()

set(why_cpu_only "")
string(TOUPPER "${LATENTA_CUDA}" wanted)
if(NOT wanted)
  set(why_cpu_only "LATENTA_CUDA was off")
elseif(wanted STREQUAL "AUTO")
  latenta_try_cuda(why_cpu_only)
  find_program(LATENTA_NVCC nvcc HINTS ENV CUDA_PATH PATH_SUFFIXES bin)
  if(why_cpu_only AND NOT LATENTA_NVCC AND NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(why_cpu_only "nvcc was not found")
  endif()
endif()

if(SKBUILD) # pip hides a build's messages, so `latenta doctor` repeats this one.
  file(WRITE ${PROJECT_BINARY_DIR}/why_cpu_only.txt "${why_cpu_only}")
  install(FILES ${PROJECT_BINARY_DIR}/why_cpu_only.txt DESTINATION latenta)
endif()
if(why_cpu_only)
  message(NOTICE "latenta: this build is CPU-only, as ${why_cpu_only}")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE) # nvcc may have been installed since an earlier search.
endif()
include(${CMAKE_CURRENT_LIST_DIR}/cuda_toolchain.cmake)
set(LATENTA_HAS_CUDA ON)
message(STATUS "latenta: building CUDA kernels for ${LATENTA_CUDA_ARCHITECTURES}")
