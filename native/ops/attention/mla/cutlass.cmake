# Gives the tcgen05 groups CUTLASS's headers, and installs its licence beside its code.
if(NOT CUTLASS_ROOT)
  set(CUTLASS_ROOT "$ENV{CUTLASS_ROOT}")
endif()
set(example "${CUTLASS_ROOT}/examples/77_blackwell_fmha")
# The second is where PyPI's package keeps it.
file(GLOB licences "${CUTLASS_ROOT}/LICENSE.txt" "${CUTLASS_ROOT}/../../nvidia_cutlass-*.dist-info/licenses/LICENSE.txt")
if(NOT EXISTS "${example}/kernel/sm100_fmha_mla_reduction.hpp" OR NOT licences)
  message(FATAL_ERROR
    "The sm_100 MLA kernel needs CUTLASS 4.2 or later, but CUTLASS_ROOT ('${CUTLASS_ROOT}') lacks its "
    "examples/77_blackwell_fmha or its licence. Point it at a checkout, or at "
    "cutlass_library/source in the nvidia-cutlass package. To do without, leave 100 out of "
    "CUDA_ARCHS or mla out of FATATTN_KERNELS.")
endif()

# Before 4.3, the cp.async loader commits a stage one copy too early, and PyPI has no later release
# of these headers. Such a kernel is compiled from a copy with 4.3's condition.
set(kernel kernel/sm100_fmha_mla_tma_warpspecialized.hpp)
set(mended "${CMAKE_CURRENT_BINARY_DIR}/cutlass")
file(READ "${example}/${kernel}" text)
string(REPLACE "if (pipeline_offset == StagesPV - 1) {" "if (pipeline_offset == StagesPV) {" text "${text}")
if(NOT text MATCHES "if \\(pipeline_offset == StagesPV\\) {")
  message(FATAL_ERROR "${example}/${kernel} has a cp.async loader that fatattn does not know. "
                      "Use CUTLASS 4.2 or 4.3.")
endif()
file(WRITE "${mended}/draft" "${text}")
configure_file("${mended}/draft" "${mended}/${kernel}" COPYONLY)

foreach(group mla_tcgen05 mla_tcgen05_gather mla_tcgen05_aids)
  target_include_directories(${group} SYSTEM PRIVATE
    "${mended}" "${CUTLASS_ROOT}/include" "${CUTLASS_ROOT}/examples/common" "${example}"
    "${example}/kernel")
  target_compile_options(${group} PRIVATE --expt-relaxed-constexpr)
endforeach()

list(GET licences 0 licence)
if(SKBUILD)
  install(FILES "${licence}" DESTINATION "${SKBUILD_METADATA_DIR}/licenses" RENAME CUTLASS-LICENSE.txt)
else()
  install(FILES "${licence}" TYPE DOC RENAME CUTLASS-LICENSE.txt)
endif()
