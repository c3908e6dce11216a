# Enables CUDA and chooses nvcc's flags. An error here means that the toolchain will not do.
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  message(FATAL_ERROR "latenta's CUDA back end needs CMake 3.25.2 or later, got ${CMAKE_VERSION}")
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES OFF CACHE STRING "OFF: latenta chooses")
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR
    "latenta's CUDA back end needs nvcc 12.8 or later, got ${CMAKE_CUDA_COMPILER_VERSION}")
endif()
find_package(CUDAToolkit REQUIRED)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

set(LATENTA_NVCC_FLAGS --expt-relaxed-constexpr -Xptxas=--warn-on-spills)
if(LATENTA_WERROR)
  list(APPEND LATENTA_NVCC_FLAGS --Werror=all-warnings -Xptxas=--warning-as-error)
endif()
# Whichever GPUs the others are for, the files in src/cuda/hopper/ are for this one alone.
set(LATENTA_HOPPER_FLAGS ${LATENTA_NVCC_FLAGS} --generate-code=arch=compute_90a,code=sm_90a)
if(CMAKE_CUDA_ARCHITECTURES)
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " LATENTA_CUDA_ARCHITECTURES)
else()
  # The other kernels use nothing newer than Ampere, so one PTX serves all, and later GPUs compile it.
  # Code for sm_80 also runs on sm_86 and sm_89.
  set(LATENTA_CUDA_ARCHITECTURES "80 90 100 120")
  list(APPEND LATENTA_NVCC_FLAGS
    "--generate-code=arch=compute_80,code=[sm_80,sm_90,sm_100,sm_120,compute_80]")
endif()
