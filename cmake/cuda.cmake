# Decides whether to build the CUDA back end, and for which GPUs. Sets LATENTA_HAS_CUDA.
set(LATENTA_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if nvcc is found")
set(LATENTA_HAS_CUDA OFF)

# The tests build these too, for the host.
set(LATENTA_CUDA_SOURCES
  blocks/attention.cu
  blocks/attention_general.cu
  blocks/attention_merge.cu
  blocks/attention_plan.cu
  blocks/gemm.cu
  blocks/gemm_general.cu
  blocks/quantise.cu
  cublas.cpp
  error_flag.cpp
  gpu.cpp
  kernels/bmm_transpose.cu
  kernels/cache.cu
  kernels/compressed.cu
  kernels/index_scores.cu
  kernels/latent_attention.cu
  kernels/layer.cu
  kernels/merge_states.cu
  kernels/mla_preprocess.cu
  kernels/mrope.cu
  kernels/norm_rope.cu
  kernels/project.cu
  kernels/table.cpp
  kernels/topk_indices.cu
  kernels/varlen_attention.cu)
list(TRANSFORM LATENTA_CUDA_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/src/cuda/)

if(LATENTA_CUDA STREQUAL "AUTO")
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE) # Look again: nvcc may have been installed since.
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "latenta: no working nvcc was found, so this build is CPU-only")
    return()
  endif()
elseif(NOT LATENTA_CUDA)
  message(STATUS "latenta: LATENTA_CUDA is off, so this build is CPU-only")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES OFF CACHE STRING "OFF: latenta chooses")
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8 OR CMAKE_VERSION VERSION_LESS 3.25.2)
  message(FATAL_ERROR "latenta's CUDA back end needs nvcc 12.8 and CMake 3.25.2 or later, got "
    "${CMAKE_CUDA_COMPILER_VERSION} and ${CMAKE_VERSION}. LATENTA_CUDA=OFF builds without it.")
endif()
find_package(CUDAToolkit REQUIRED)
set(LATENTA_HAS_CUDA ON)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

set(LATENTA_NVCC_FLAGS --expt-relaxed-constexpr -Xptxas=--warn-on-spills)
if(LATENTA_WERROR)
  list(APPEND LATENTA_NVCC_FLAGS --Werror=all-warnings -Xptxas=--warning-as-error)
endif()
if(CMAKE_CUDA_ARCHITECTURES)
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " LATENTA_CUDA_ARCHITECTURES)
else()
  # The kernels use nothing newer than Ampere, so one PTX serves all, and later GPUs compile it.
  # Code for sm_80 also runs on sm_86 and sm_89.
  set(LATENTA_CUDA_ARCHITECTURES "80 90 100 120")
  list(APPEND LATENTA_NVCC_FLAGS
    "--generate-code=arch=compute_80,code=[sm_80,sm_90,sm_100,sm_120,compute_80]")
endif()
message(STATUS "latenta: building CUDA kernels for ${LATENTA_CUDA_ARCHITECTURES}")
