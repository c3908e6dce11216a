set(LATENTA_GOOGLETEST "" CACHE PATH "GoogleTest's source, where none is built for the target")
if(LATENTA_GOOGLETEST)
  set(BUILD_GMOCK OFF CACHE BOOL "")
  add_subdirectory(${LATENTA_GOOGLETEST} googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
endif()

add_executable(latenta_tests
  attention_plan_test.cpp
  attention_test.cpp
  c_api_test.cpp
  compressed_test.cpp
  cuda_tiles_test.cpp
  executor_test.cpp
  format_test.cpp
  layer_test.cpp
  mrope_test.cpp
  projection_test.cpp
  quantised_test.cpp
  schedule_test.cpp
  self_check_test.cpp
  tensor_test.cpp)
set_target_properties(latenta_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# Their constants have the names of others'.
set_source_files_properties(compressed_test.cpp layer_test.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(latenta_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
if(amx IN_LIST LATENTA_MODELLED_ISAS)
  target_compile_definitions(latenta_tests PRIVATE LATENTA_AMX_IS_MODELLED)
endif()
target_compile_options(latenta_tests PRIVATE ${LATENTA_WARNINGS})
target_link_libraries(latenta_tests PRIVATE latenta GTest::gtest_main)
add_test(NAME latenta_tests COMMAND latenta_tests)
