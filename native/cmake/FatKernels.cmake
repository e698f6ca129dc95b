# An ahead-of-time build system for CUDA kernels: many targets, one library, one registry.
# Each included file holds one function and documents it.
include_guard(GLOBAL)

include("${CMAKE_CURRENT_LIST_DIR}/FatAddKernelGroups.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/FatEnableCuda.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/FatFindNvcc.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/FatGroupImages.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/FatKernelGroup.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/FatParseArchs.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/FatSpeedUpBuilds.cmake")
