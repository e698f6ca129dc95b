"""The operations for PyTorch's tracers: torch.compile, torch.export and autograd. Forward only."""

from ._functions import (
    append_kv,
    append_latent,
    attention,
    dequantize,
    gated_norm,
    kda,
    merge,
    mla,
    quantize,
    select_keys,
    short_conv,
)
from ._sdpa import scaled_dot_product_attention
from ._sharded import sharded_attention

__all__ = [
    "append_kv",
    "append_latent",
    "attention",
    "dequantize",
    "gated_norm",
    "kda",
    "merge",
    "mla",
    "quantize",
    "scaled_dot_product_attention",
    "select_keys",
    "sharded_attention",
    "short_conv",
]
