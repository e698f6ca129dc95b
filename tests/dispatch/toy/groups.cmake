fat_kernel_group(toy_simt FAMILY toy SOURCES simt.cu ARCHS 50+)
