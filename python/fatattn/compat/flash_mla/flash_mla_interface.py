"""The dense decoding functions."""

from typing import Any

import torch
from torch import Tensor

from fatattn._errors import refuse_argument
from fatattn.torch import mla

from .._conventions import heads_first


class FlashMLASchedMeta:
    """Empty: fatattn's kernels schedule themselves on the device."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives out [B, Sq, H, head_dim_v] and lse [B, H, Sq]."""
    for name, value in {
        "indices": indices,
        "attn_sink": attn_sink,
        "extra_k_cache": extra_k_cache,
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "topk_length": topk_length,
        "extra_topk_length": extra_topk_length,
    }.items():
        if value is not None:
            refuse_argument(name, "fatattn has no sparse attention")
    if is_fp8_kvcache:
        refuse_argument("is_fp8_kvcache", "mla reads fp16 and bf16 caches")
    if num_splits is not None:
        refuse_argument("num_splits", "it must be the None that get_mla_metadata gives")
    if q.ndim != 4 or k_cache.ndim != 4 or q.shape[2] % k_cache.shape[2]:
        raise ValueError(
            f"q has shape {list(q.shape)} and k_cache {list(k_cache.shape)}; they must be "
            "[B, Sq, H, D] and [pages, page_size, Hkv, D], with H a multiple of Hkv"
        )
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    results = [
        mla(
            queries, cache, scale=scale, v_dim=head_dim_v, causal=causal, kv_lens=cache_seqlens,
            page_table=block_table, return_lse=True,
        )
        for queries, cache in zip(q.chunk(k_cache.shape[2], 2), k_cache.unbind(2), strict=True)
    ]  # fmt: skip
    out, lse = (torch.cat(x, 2) if len(x) > 1 else x[0] for x in zip(*results, strict=True))
    return out, heads_first(lse)
