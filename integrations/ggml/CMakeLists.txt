# Builds libggml-latenta.so for one checkout of llama.cpp, of which it needs only the source:
#
#   cmake -S integrations/ggml -B build/ggml -DLLAMA_CPP=path && cmake --build build/ggml
cmake_minimum_required(VERSION 3.20)
project(ggml-latenta LANGUAGES CXX)

set(LLAMA_CPP "" CACHE PATH "The source of the llama.cpp that will load the plug-in")
set(LLAMA_BUILD_COMMIT "" CACHE STRING "Its commit; by default, git is asked")
set(ggml ${LLAMA_CPP}/ggml)
if(NOT EXISTS ${ggml}/src/ggml-cpu/traits.h)
  message(FATAL_ERROR "LLAMA_CPP must be a checkout of llama.cpp, got '${LLAMA_CPP}'")
endif()

# The plug-in uses ggml's private headers, so it runs only in the version and commit found here.
file(READ ${ggml}/CMakeLists.txt text)
foreach(part MAJOR MINOR PATCH)
  string(REGEX MATCH "set\\(GGML_VERSION_${part} ([0-9]+)\\)" found "${text}")
  list(APPEND ggml_version ${CMAKE_MATCH_1})
endforeach()
list(JOIN ggml_version . ggml_version)

set(ggml_commit ${LLAMA_BUILD_COMMIT})
if(LLAMA_BUILD_COMMIT STREQUAL "")
  execute_process(COMMAND git rev-parse --short HEAD WORKING_DIRECTORY ${ggml}
    OUTPUT_VARIABLE ggml_commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  # Git appends to this log whenever the checkout moves to another commit.
  execute_process(COMMAND git rev-parse --absolute-git-dir WORKING_DIRECTORY ${ggml}
    OUTPUT_VARIABLE git_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(EXISTS ${git_dir}/logs/HEAD)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${git_dir}/logs/HEAD)
  endif()
endif()
if(NOT ggml_commit MATCHES "^[0-9a-f]+$")
  message(FATAL_ERROR "LLAMA_CPP must have a commit, by which the plug-in recognises it, but git "
    "finds none in ${LLAMA_CPP}. Clone llama.cpp, or commit that folder, and then rebuild it.")
endif()
message(STATUS "Building the plug-in for ggml ${ggml_version} (${ggml_commit})")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# latenta is linked in, and runs on ggml's threads.
set(LATENTA_OPENMP OFF CACHE BOOL "" FORCE)
set(LATENTA_CUDA OFF CACHE STRING "" FORCE)
add_subdirectory(../.. latenta EXCLUDE_FROM_ALL)

add_library(ggml-latenta MODULE
  attention.cpp
  expanded.cpp
  expansion.cpp
  hook.cpp
  mask.cpp
  pattern.cpp
  plugin.cpp
  report.cpp
  rows.cpp
  selection.cpp
  team.cpp)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(ggml-latenta PROPERTIES
  CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF CXX_SCAN_FOR_MODULES OFF
  CXX_VISIBILITY_PRESET hidden LINK_DEPENDS ${exports} UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(ggml-latenta SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
target_compile_definitions(ggml-latenta PRIVATE
  LATENTA_GGML_VERSION="${ggml_version}" LATENTA_GGML_COMMIT="${ggml_commit}")
target_compile_options(ggml-latenta PRIVATE
  -Wall -Wextra -Wshadow $<$<BOOL:${LATENTA_WERROR}>:-Werror>)
target_link_libraries(ggml-latenta PRIVATE latenta::latenta ${CMAKE_DL_LIBS})
# ggml's functions come from the program that loads the plug-in. The CPU back end keeps pointers
# into the plug-in, so it is never unmapped.
target_link_options(ggml-latenta PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
