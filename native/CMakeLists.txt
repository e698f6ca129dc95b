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
  ops/attention/decode/plan.cpp
  fatkernels/runtime/device.cpp
  dispatch/explain.cpp
  fatkernels/runtime/images.cpp
  ops/kda/chunked/plan.cpp
  ops/attention/mla/plan.cpp
  ops/attention/prefill/simt_plan.cpp
  ops/attention/select.cpp
  ops/attention/common/split_plan.cpp
  fatkernels/runtime/target.cpp
  ops/attention/mla/tcgen05_plan.cpp
  ops/attention/prefill/plan.cpp
  dispatch/tuning.cpp
  tuning/tuning_file.cpp)
target_link_libraries(fatattn_selection PUBLIC fatattn_core fatattn_headers)

# All else but the registry, which the fuzzer replaces.
add_library(fatattn_host OBJECT
  ops/attention/api.cpp
  ops/attention/args.cpp
  ops/cache/api.cpp
  api/call.cpp
  api/call_log.cpp
  api/fields.cpp
  api/index_checks.cpp
  ops/kda/api.cpp
  ops/kda/args.cpp
  api/library.cpp
  ops/cache/merge_api.cpp
  ops/attention/mla_args.cpp
  api/options.cpp
  api/overlap.cpp
  api/tensor.cpp
  ops/attention/cpu.cpp
  ops/cache/cpu.cpp
  ops/kda/cpu.cpp
  common/parallel.cpp
  dispatch/run.cpp
  log/exit_log.cpp
  log/recorder.cpp
  log/tally.cpp
  log/usage.cpp)
target_link_libraries(fatattn_host PUBLIC fatattn_selection Threads::Threads ${CMAKE_DL_LIBS})

add_library(fatattn SHARED fatkernels/runtime/registry.cpp)
target_link_libraries(fatattn PRIVATE fatattn_host fatattn_selection)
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
  target_sources(fatattn_host PRIVATE fatkernels/runtime/gpu_none.cpp)
  # Without CUDA, nothing reads the fields of the queue and the probe.
  set_source_files_properties(fatkernels/runtime/gpu_none.cpp PROPERTIES
    COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:Clang>:-Wno-unused-private-field>")
endif()

include(kernels/groups.cmake)
fat_add_kernel_groups(fatattn
  FAMILIES "${FATATTN_KERNELS}"
  LINK fatattn_core
  REGISTRY "${CMAKE_CURRENT_BINARY_DIR}/kernel_groups.inc"
  MANIFEST "${PROJECT_BINARY_DIR}/kernel_groups.json")
if(TARGET mla_tcgen05)
  include(ops/attention/mla/cutlass.cmake)
endif()

include(sdk/install.cmake)
