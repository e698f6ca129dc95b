fat_kernel_group(mla_gather_fp8_wgmma FAMILY mla SOURCES fp8.cu ARCHS 90a EXPECT_SASS HGMMA UBLKCP)
fat_kernel_group(mla_gather_bf16_wgmma FAMILY mla SOURCES bf16.cu ARCHS 90a EXPECT_SASS HGMMA LDGSTS)
# At the default level, ptxas spills a few registers.
fat_kernel_group(mla_gather_mma FAMILY mla SOURCES mma.cu ARCHS 80+ EXPECT_SASS HMMA LDSM LDGSTS
  OPTIONS -Xptxas=--register-usage-level=3)
fat_kernel_group(mla_gather_cluster FAMILY mla SOURCES mma_cluster.cu ARCHS 90+ EXPECT_SASS HMMA LDSM LDGSTS)
fat_kernel_group(mla_gather_simt FAMILY mla SOURCES simt.cu ARCHS 50+)
