fat_kernel_group(kda_simt FAMILY kda SOURCES simt.cu ARCHS 50+)
