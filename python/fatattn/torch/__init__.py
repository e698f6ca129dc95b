"""The operations for PyTorch's tracers: torch.compile, torch.export and autograd. Forward only."""

from ._functions import (
    append_kv,
    attention,
    dequantize,
    gated_norm,
    kda,
    merge,
    mla,
    quantize,
    short_conv,
)
from ._sdpa import scaled_dot_product_attention
from ._sharded import sharded_attention

__all__ = [
    "append_kv",
    "attention",
    "dequantize",
    "gated_norm",
    "kda",
    "merge",
    "mla",
    "quantize",
    "scaled_dot_product_attention",
    "sharded_attention",
    "short_conv",
]
