# An ahead-of-time build system for CUDA kernels: many targets, one library, one registry.
# Each included file has one job and documents it. The public functions are fat_enable_cuda,
# fat_speed_up_builds, fat_kernel_group and fat_add_kernel_groups.
include_guard(GLOBAL)

if(CMAKE_VERSION VERSION_LESS 3.25)
  message(FATAL_ERROR "FatKernels needs CMake 3.25 or later, not ${CMAKE_VERSION}.")
endif()
cmake_policy(VERSION 3.25)

include("${CMAKE_CURRENT_LIST_DIR}/FatAddKernelGroups.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/FatAddRuntime.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/FatEnableCuda.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/FatFindNvcc.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/FatGroupImages.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/FatKernelGroup.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/FatParseArchs.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/FatSpeedUpBuilds.cmake")
