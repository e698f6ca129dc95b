fat_kernel_group(decode_wgmma FAMILY decode SOURCES wgmma.cu ARCHS 90a EXPECT_SASS HGMMA LDGSTS)
fat_kernel_group(mla_mma_hopper FAMILY mla SOURCES mla.cu ARCHS 90a EXPECT_SASS HMMA LDSM LDGSTS)
