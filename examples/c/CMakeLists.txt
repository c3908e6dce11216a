cmake_minimum_required(VERSION 3.20)
project(latenta_c_example LANGUAGES C)

find_package(latenta REQUIRED COMPONENTS c)
find_package(Threads REQUIRED)

add_executable(paged_attention paged_attention.c pool.c)
target_link_libraries(paged_attention PRIVATE latenta::c Threads::Threads m)
