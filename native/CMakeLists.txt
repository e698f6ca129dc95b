include(GNUInstallDirs)
find_package(Threads REQUIRED)
include(dependencies.cmake)

add_library(fatattn_warnings INTERFACE)
target_compile_options(fatattn_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow>"
  # Without CUDA, nothing reads the fields of the stream and the probe.
  "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-unused-private-field>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
if(FATATTN_WERROR)
  target_compile_options(fatattn_warnings INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Werror>" "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()

add_library(fatattn_core INTERFACE)
target_include_directories(fatattn_core INTERFACE . include)
target_link_libraries(fatattn_core INTERFACE fatattn_warnings)
# Quantized bytes must not depend on whether the compiler fuses a multiply with an add.
target_compile_options(fatattn_core INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>")
target_compile_options(fatattn_core INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:--jump-table-density=50>")

# A new folder of kernels needs no line here.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS api/*.cpp common/*.cpp log/*.cpp ops/*.cpp tuning/*.cpp)
file(GLOB group_files CONFIGURE_DEPENDS ops/*/*/groups.cmake)
# Groups are compiled in this order, and prefill's take the longest.
list(PREPEND group_files "${CMAKE_CURRENT_SOURCE_DIR}/ops/attention/prefill/groups.cmake")
list(REMOVE_DUPLICATES group_files)

# All but the contact with CUDA, which the native tests replace.
list(FILTER sources EXCLUDE REGEX "_(cuda|none)\\.cpp$")
add_library(fatattn_host OBJECT ${sources})
# These parse the same large headers, so they are compiled in a few large units.
file(GLOB shared_sources api/*.cpp common/*.cpp log/*.cpp)
list(FILTER shared_sources EXCLUDE REGEX "_(cuda|none)\\.cpp$")
set_source_files_properties(${shared_sources} PROPERTIES UNITY_GROUP shared)
foreach(operation cache gather indexer kda)
  file(GLOB own_sources ops/${operation}/*.cpp ops/${operation}/*/*.cpp)
  set_source_files_properties(${own_sources} PROPERTIES UNITY_GROUP ${operation})
endforeach()
# Attention's folders stay apart, since their plans have private names in common.
file(GLOB own_sources ops/attention/*.cpp ops/attention/common/*.cpp)
set_source_files_properties(${own_sources} PROPERTIES UNITY_GROUP attention)
set_target_properties(fatattn_host PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_link_libraries(fatattn_host
  PUBLIC fatattn_core fatattn_runtime fatattn_headers Threads::Threads ${CMAKE_DL_LIBS})

if(FAT_TARGETS)
  add_library(fatattn SHARED log/probe_cuda.cpp)
else()
  add_library(fatattn SHARED log/probe_none.cpp)
endif()
target_link_libraries(fatattn PRIVATE fatattn_host)
target_include_directories(fatattn INTERFACE "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
add_library(fatattn::fatattn ALIAS fatattn)
target_link_options(fatattn PRIVATE
  -static-libstdc++ -static-libgcc
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map" LINKER:--no-undefined)
set_target_properties(fatattn PROPERTIES
  SOVERSION 1 LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

foreach(file IN LISTS group_files)
  include("${file}")
endforeach()
fat_add_kernel_groups(fatattn
  RUNTIME fatattn
  FAMILIES "${FATATTN_KERNELS}"
  LINK fatattn_core
  MANIFEST "${PROJECT_BINARY_DIR}/kernel_groups.json")
target_compile_definitions(fatattn_runtime PUBLIC FK_FAMILIES_SETTING="FATATTN_KERNELS")
target_link_libraries(fatattn_runtime PRIVATE fatattn_warnings)
if(TARGET mla_tcgen05)
  include(ops/attention/mla/cutlass.cmake)
endif()

include(sdk/install.cmake)
