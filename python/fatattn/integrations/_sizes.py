"""The sizes that the plug-ins tell their engines of."""

MOST_CHANNELS = 576
TILE_KEYS = 16  # smaller pages get slower kernels
