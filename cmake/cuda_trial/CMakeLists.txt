# Builds a small kernel with the back end's flags and libraries, to see whether the toolchain can.
cmake_minimum_required(VERSION 3.20)
project(cuda_trial LANGUAGES CXX)
include(../cuda_toolchain.cmake)
add_executable(trial trial.cu)
target_compile_options(trial PRIVATE ${LATENTA_NVCC_FLAGS})
target_link_libraries(trial PRIVATE CUDA::cudart_static)
