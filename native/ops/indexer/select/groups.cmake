fat_kernel_group(indexer_wgmma FAMILY mla SOURCES wgmma.cu ARCHS 90a EXPECT_SASS QGMMA)
fat_kernel_group(indexer_mma FAMILY mla SOURCES mma.cu ARCHS 80+ EXPECT_SASS HMMA)
fat_kernel_group(indexer_simt FAMILY mla SOURCES simt.cu ARCHS 50+)
