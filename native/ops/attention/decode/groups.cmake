fat_kernel_group(decode_mma FAMILY decode SOURCES mma.cu ARCHS 75+ EXPECT_SASS HMMA LDSM LDGSTS)
fat_kernel_group(decode_simt FAMILY decode SOURCES simt.cu ARCHS 50+)
fat_kernel_group(decode_mma_hopper FAMILY decode SOURCES hopper/kernel.cu ARCHS 90a EXPECT_SASS HMMA LDSM LDGSTS)
