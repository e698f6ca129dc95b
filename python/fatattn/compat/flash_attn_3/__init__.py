"""FlashAttention-3's package, which holds its interface under a second name."""

__version__ = "3.0.0"
