include(GNUInstallDirs)
find_package(Threads REQUIRED)
include(dependencies.cmake)

add_library(fatattn_warnings INTERFACE)
target_compile_options(fatattn_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
if(FATATTN_WERROR)
  target_compile_options(fatattn_warnings INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Werror>" "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()

add_library(fatattn_core INTERFACE)
target_include_directories(fatattn_core INTERFACE . include "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(fatattn_core INTERFACE fatattn_warnings)
# Quantized bytes must not depend on whether the compiler fuses a multiply with an add.
target_compile_options(fatattn_core INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>")
target_compile_options(fatattn_core INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:--jump-table-density=50>")

target_compile_definitions(fatattn_core INTERFACE
  FK_LIBRARY="fatattn" FK_FAMILIES_SETTING="FATATTN_KERNELS" FK_UNIVERSAL_GROUP=cache_simt)

# A new folder of kernels needs no line here.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS
  api/*.cpp common/*.cpp fatkernels/runtime/*.cpp log/*.cpp ops/*.cpp tuning/*.cpp)
file(GLOB group_files CONFIGURE_DEPENDS ops/*/*/groups.cmake)

# All but the registry and the contact with CUDA, which the native tests replace.
list(FILTER sources EXCLUDE REGEX "(/registry|_cuda|_none)\\.cpp$")
add_library(fatattn_host OBJECT ${sources})
target_link_libraries(fatattn_host PUBLIC fatattn_core fatattn_headers Threads::Threads ${CMAKE_DL_LIBS})

add_library(fatattn_without_cuda OBJECT EXCLUDE_FROM_ALL fatkernels/runtime/gpu_none.cpp log/probe_none.cpp)
target_link_libraries(fatattn_without_cuda PRIVATE fatattn_core)
# Nothing there reads the fields of the stream and the probe.
target_compile_options(fatattn_without_cuda PRIVATE "$<$<CXX_COMPILER_ID:Clang>:-Wno-unused-private-field>")

add_library(fatattn SHARED fatkernels/runtime/registry.cpp)
target_link_libraries(fatattn PRIVATE fatattn_host)
target_include_directories(fatattn INTERFACE "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
add_library(fatattn::fatattn ALIAS fatattn)
target_link_options(fatattn PRIVATE
  -static-libstdc++ -static-libgcc
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map" LINKER:--no-undefined)
set_target_properties(fatattn PROPERTIES
  SOVERSION 1 LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

if(FAT_TARGETS)
  target_sources(fatattn PRIVATE fatkernels/runtime/gpu_cuda.cpp log/probe_cuda.cpp)
else()
  target_link_libraries(fatattn PRIVATE fatattn_without_cuda)
endif()

foreach(file IN LISTS group_files)
  include("${file}")
endforeach()
fat_add_kernel_groups(fatattn
  FAMILIES "${FATATTN_KERNELS}"
  LINK fatattn_core
  REGISTRY "${CMAKE_CURRENT_BINARY_DIR}/kernel_groups.inc"
  MANIFEST "${PROJECT_BINARY_DIR}/kernel_groups.json")
if(TARGET mla_tcgen05)
  include(ops/attention/mla/cutlass.cmake)
endif()

include(sdk/install.cmake)
