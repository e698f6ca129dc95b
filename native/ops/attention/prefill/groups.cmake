fat_kernel_group(prefill_wgmma FAMILY prefill SOURCES wgmma.cu ARCHS 90a EXPECT_SASS HGMMA UTMALDG)
fat_kernel_group(prefill_wgmma_gather FAMILY prefill SOURCES wgmma_gather.cu ARCHS 90a EXPECT_SASS HGMMA)
# At the default level, ptxas spills a few registers on sm_80.
fat_kernel_group(prefill_mma FAMILY prefill SOURCES mma.cu ARCHS 75+ EXPECT_SASS HMMA LDSM LDGSTS
  OPTIONS -Xptxas=--register-usage-level=3)
fat_kernel_group(prefill_aids FAMILY prefill SOURCES auxiliary.cu ARCHS 75+)
fat_kernel_group(prefill_simt FAMILY prefill SOURCES simt.cu ARCHS 50+)
