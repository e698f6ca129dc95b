cmake_minimum_required(VERSION 3.25)
project(gram LANGUAGES CXX)

find_package(FatKernels CONFIG REQUIRED)
fat_enable_cuda()
fat_speed_up_builds()

# Best first: the registry keeps this order.
fat_kernel_group(tensor_cores SOURCES tensor_cores.cu ARCHS 80+)
fat_kernel_group(simt SOURCES simt.cu ARCHS 50+)

add_library(gram MODULE launch.cpp)
target_include_directories(gram PRIVATE "${PROJECT_BINARY_DIR}")
fat_add_kernel_groups(gram REGISTRY "${PROJECT_BINARY_DIR}/groups.inc")
install(TARGETS gram DESTINATION gram)
