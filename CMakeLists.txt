cmake_minimum_required(VERSION 3.25)

file(STRINGS native/include/fatattn/fatattn.h version_line REGEX "define FATATTN_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(fatattn VERSION ${version} LANGUAGES CXX)

set(CUDA_ARCHS "" CACHE STRING "GPU targets, such as 80;90;100, or native, all or none")
set(FATATTN_KERNELS "" CACHE STRING "Kernel families to build, such as decode,prefill; default all")
option(FATATTN_WERROR "Treat compiler warnings as errors" OFF)
option(FATATTN_BUILD_TESTS "Build the native test programs" OFF)

# The environment is read on every configure, so that a reused build folder follows it.
foreach(setting CUDA_ARCHS FATATTN_KERNELS)
  if("${${setting}}" STREQUAL "")
    set(${setting} "$ENV{${setting}}")
  endif()
endforeach()

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

include(native/cmake/FatKernels.cmake)
fat_enable_cuda(ARCHS "${CUDA_ARCHS}")
fat_speed_up_builds()

add_subdirectory(native)
if(SKBUILD)
  add_subdirectory(native/bindings)
endif()
if(FATATTN_BUILD_TESTS)
  add_subdirectory(tests/native)
endif()
