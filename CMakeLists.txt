cmake_minimum_required(VERSION 3.20)

# pyproject.toml holds the version.
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(latenta VERSION ${version} LANGUAGES CXX)

option(LATENTA_TESTS "Build the C++ tests; needs GoogleTest" OFF)
option(LATENTA_EMULATION "Build the CUDA kernels for the host, for the Python tests" OFF)
option(LATENTA_SANITIZE "Build with ASan and UBSan" OFF)
option(LATENTA_WERROR "Treat warnings, and register spills in GPU kernels, as errors" OFF)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(isas avx2 avx512 avx512_vnni avx512_bf16 amx)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  set(isas neon neon_bf16)
endif()
set(LATENTA_ISAS "${isas}" CACHE STRING "The CPU kernels to build, besides portable; or native")
if(LATENTA_ISAS STREQUAL "native")
  include(cmake/native_isa.cmake)
endif()
set(LATENTA_MODELLED_ISAS "" CACHE STRING "For tests: further AVX-512 or AMX sets, on a model")

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "latenta needs GCC or Clang, got ${CMAKE_CXX_COMPILER_ID}")
endif()
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

include(GNUInstallDirs)
find_package(OpenMP REQUIRED COMPONENTS CXX)
include(cmake/cuda.cmake)

set(LATENTA_WARNINGS -Wall -Wextra -Wshadow $<$<BOOL:${LATENTA_WERROR}>:-Werror>)
if(LATENTA_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all;-g1;-O0>")
  # Calls in place of inline checks take a third off the time to compile.
  add_compile_options(
    $<$<COMPILE_LANG_AND_ID:CXX,GNU>:--param=asan-instrumentation-with-call-threshold=500>)
  add_link_options(-fsanitize=address,undefined)
endif()

if(SKBUILD) # A wheel carries the C++ package inside the Python one.
  set(CMAKE_INSTALL_LIBDIR latenta/lib)
  set(CMAKE_INSTALL_INCLUDEDIR latenta/include)
endif()
add_subdirectory(src)
if(SKBUILD)
  add_subdirectory(bindings)
endif()
include(cmake/install.cmake)

if(LATENTA_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(LATENTA_EMULATION)
  add_subdirectory(tests/emulation)
endif()
