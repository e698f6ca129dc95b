include("${CMAKE_CURRENT_LIST_DIR}/../../fatkernels/cmake/FatKernelsConfig.cmake")
