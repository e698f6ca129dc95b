# Every kernel group, declared once. The binary and the registry both come from these lines.
fat_kernel_group(decode_mma FAMILY decode SOURCES decode/mma.cu ARCHS 80+ EXPECT_SASS HMMA LDSM LDGSTS)
fat_kernel_group(decode_simt FAMILY decode SOURCES decode/simt.cu ARCHS 50+)
fat_kernel_group(prefill_simt FAMILY prefill SOURCES prefill/simt.cu ARCHS 50+)
fat_kernel_group(kda_mma FAMILY kda SOURCES kda/mma.cu ARCHS 80+ EXPECT_SASS HMMA)
fat_kernel_group(kda_simt FAMILY kda SOURCES kda/simt.cu ARCHS 50+)
fat_kernel_group(cache_simt SOURCES cache/simt.cu ARCHS 50+)
