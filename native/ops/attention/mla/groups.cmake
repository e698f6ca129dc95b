# Not 100f: SGLang found CUTLASS's kernel wrong on sm_103.
fat_kernel_group(mla_tcgen05 FAMILY mla SOURCES tcgen05.cu ARCHS 100a EXPECT_SASS UTCHMMA UTMALDG UNVERIFIED MAY_SPILL MEGABYTES 4096)
fat_kernel_group(mla_tcgen05_gather FAMILY mla SOURCES tcgen05_gather.cu ARCHS 100a EXPECT_SASS UTCHMMA LDGSTS UNVERIFIED MAY_SPILL MEGABYTES 4096)
fat_kernel_group(mla_tcgen05_aids FAMILY mla SOURCES tcgen05_auxiliary.cu ARCHS 100a UNVERIFIED)
fat_kernel_group(mla_wgmma FAMILY mla SOURCES wgmma.cu ARCHS 90a EXPECT_SASS HGMMA UTMALDG)
fat_kernel_group(mla_mma FAMILY mla SOURCES mma.cu ARCHS 75+ EXPECT_SASS HMMA LDSM LDGSTS)
fat_kernel_group(mla_staging FAMILY mla SOURCES staging.cu ARCHS 75+)
