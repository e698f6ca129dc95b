fat_kernel_group(neighbours_simt FAMILY kda SOURCES simt.cu ARCHS 50+)
