fat_kernel_group(decode_mma FAMILY decode SOURCES mma.cu ARCHS 80+ EXPECT_SASS HMMA LDSM LDGSTS)
fat_kernel_group(decode_simt FAMILY decode SOURCES simt.cu ARCHS 50+)
