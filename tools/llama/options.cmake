# The options with which `make llama` builds llama.cpp. CMake reads this file with -C.
set(CMAKE_BUILD_TYPE Release CACHE STRING "")

# llama-server reads GGML_BACKEND_PATH only if its back ends are loaded at run time. That rules out
# GGML_NATIVE, so the compiler's own flag selects this machine's instructions.
set(GGML_BACKEND_DL ON CACHE BOOL "")
set(CMAKE_C_FLAGS -march=native CACHE STRING "")
set(CMAKE_CXX_FLAGS -march=native CACHE STRING "")
foreach(option NATIVE SSE42 AVX AVX2 BMI2 FMA F16C)
  set(GGML_${option} OFF CACHE BOOL "")
endforeach()

# The first of these would download a web page, and the second needs a system package.
set(LLAMA_USE_PREBUILT_UI OFF CACHE BOOL "")
set(LLAMA_OPENSSL OFF CACHE BOOL "")
set(LLAMA_BUILD_EXAMPLES OFF CACHE BOOL "")
set(LLAMA_BUILD_APP OFF CACHE BOOL "")
set(LLAMA_ALL_WARNINGS OFF CACHE BOOL "")
