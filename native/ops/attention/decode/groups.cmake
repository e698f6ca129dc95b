fat_kernel_group(decode_mma FAMILY decode SOURCES mma.cu ARCHS 75+ EXPECT_SASS HMMA LDSM LDGSTS)
fat_kernel_group(decode_simt FAMILY decode SOURCES simt.cu ARCHS 50+)
# Its variants for q8_0 and q4_0 read words, and so have no LDSM.
fat_kernel_group(decode_mma_hopper FAMILY decode SOURCES hopper/kernel.cu ARCHS 90a EXPECT_SASS HMMA LDGSTS)
