cmake_minimum_required(VERSION 3.18)
project(decode LANGUAGES C)
set(CMAKE_C_STANDARD 99)

find_package(fatattn 0.1 CONFIG REQUIRED)
add_executable(decode decode.c)
target_link_libraries(decode PRIVATE fatattn::fatattn m)

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  add_executable(decode_gpu decode_gpu.c)
  target_link_libraries(decode_gpu PRIVATE fatattn::fatattn CUDA::cudart m)
endif()
