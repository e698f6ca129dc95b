fat_kernel_group(kda_mma FAMILY kda SOURCES mma.cu ARCHS 80+ EXPECT_SASS HMMA)
fat_kernel_group(kda_survey FAMILY kda SOURCES survey.cu ARCHS 80+)
fat_kernel_group(kda_wgmma FAMILY kda SOURCES hopper/kernel.cu ARCHS 90a EXPECT_SASS HGMMA UTMALDG)
