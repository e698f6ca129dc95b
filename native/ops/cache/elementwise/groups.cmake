fat_kernel_group(cache_simt SOURCES simt.cu ARCHS 50+)
