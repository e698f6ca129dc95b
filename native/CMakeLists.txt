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

# Selection touches no GPU, so the native tests link it alone.
add_library(fatattn_selection OBJECT
  dispatch/decode_plan.cpp
  dispatch/device.cpp
  dispatch/explain.cpp
  dispatch/images.cpp
  dispatch/kda_plan.cpp
  dispatch/mla_plan.cpp
  dispatch/prefill_plan.cpp
  dispatch/select.cpp
  dispatch/split_plan.cpp
  dispatch/target.cpp
  dispatch/tcgen05_plan.cpp
  dispatch/tiled_plan.cpp
  dispatch/tuning.cpp
  dispatch/tuning_file.cpp)
target_link_libraries(fatattn_selection PUBLIC fatattn_core fatattn_headers)

# All else but the registry, which the fuzzer replaces.
add_library(fatattn_host OBJECT
  api/attention.cpp
  api/attention_args.cpp
  api/cache.cpp
  api/call.cpp
  api/call_log.cpp
  api/fields.cpp
  api/index_checks.cpp
  api/kda.cpp
  api/kda_args.cpp
  api/library.cpp
  api/merge.cpp
  api/mla_args.cpp
  api/options.cpp
  api/overlap.cpp
  api/tensor.cpp
  cpu/attention.cpp
  cpu/cache.cpp
  cpu/kda.cpp
  cpu/parallel.cpp
  dispatch/run.cpp
  log/exit_log.cpp
  log/recorder.cpp
  log/tally.cpp
  log/usage.cpp)
target_link_libraries(fatattn_host PUBLIC fatattn_selection Threads::Threads ${CMAKE_DL_LIBS})

add_library(fatattn SHARED dispatch/registry.cpp)
target_link_libraries(fatattn PRIVATE fatattn_host fatattn_selection)
target_include_directories(fatattn INTERFACE "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
add_library(fatattn::fatattn ALIAS fatattn)
target_link_options(fatattn PRIVATE
  -static-libstdc++ -static-libgcc
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map" LINKER:--no-undefined)
set_target_properties(fatattn PROPERTIES
  SOVERSION 1 LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

if(FAT_TARGETS)
  target_sources(fatattn PRIVATE dispatch/gpu_cuda.cpp dispatch/probe_cuda.cpp)
else()
  target_sources(fatattn_host PRIVATE dispatch/gpu_none.cpp)
  # Without CUDA, nothing reads the fields of the queue and the probe.
  set_source_files_properties(dispatch/gpu_none.cpp PROPERTIES
    COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:Clang>:-Wno-unused-private-field>")
endif()

include(kernels/groups.cmake)
fat_add_kernel_groups(fatattn
  FAMILIES "${FATATTN_KERNELS}"
  LINK fatattn_core
  REGISTRY "${CMAKE_CURRENT_BINARY_DIR}/kernel_groups.inc"
  MANIFEST "${PROJECT_BINARY_DIR}/kernel_groups.json")
if(TARGET mla_tcgen05)
  include(kernels/mla/cutlass.cmake)
endif()

include(sdk/install.cmake)
