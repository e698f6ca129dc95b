"""The functions for decoding, and for sparse prefill."""

from typing import Any

import torch
from torch import Tensor

from fatattn._errors import refuse_argument
from fatattn.torch import mla
from fatattn.torch._functions import mla_with_statistics

from .._conventions import heads_first

_FORMATS = {656: "fp8_ds_mla", 584: "fp8_ds_v4"}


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
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives out [B, Sq, H, head_dim_v] and lse [B, H, Sq], which leaves the sink out."""
    if num_splits is not None:
        refuse_argument("num_splits", "it must be the None that get_mla_metadata gives")
    if q.ndim != 4 or k_cache.ndim != 4 or q.shape[2] % k_cache.shape[2]:
        raise ValueError(
            f"q has shape {list(q.shape)} and k_cache {list(k_cache.shape)}; they must be "
            "[B, Sq, H, D] and [pages, page_size, Hkv, D], with H a multiple of Hkv"
        )
    if is_fp8_kvcache and k_cache.shape[3] not in _FORMATS:
        raise ValueError(
            f"k_cache has {k_cache.shape[3]} bytes for a token; with is_fp8_kvcache it must have "
            "656 or 584"
        )
    settings: dict[str, Any] = {
        "scale": q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale,
        "v_dim": head_dim_v,
        "cache_format": _FORMATS[k_cache.shape[3]] if is_fp8_kvcache else None,
    }
    lists: dict[str, Any] = {
        "indices": indices,
        "index_lens": topk_length,
        "extra_cache": None if extra_k_cache is None else _one_head("extra_k_cache", extra_k_cache),
        "extra_indices": extra_indices_in_kvcache,
        "extra_index_lens": extra_topk_length,
    }
    if indices is not None and attn_sink is not None:
        cache = _one_head("k_cache", k_cache)
        result, _, lse = mla_with_statistics(
            q, cache, **settings, **lists, with_max=False, sinks=attn_sink, out=out
        )
        return result, heads_first(lse)
    if attn_sink is not None:
        refuse_argument("attn_sink", "FlashMLA takes it only with indices")
    if indices is None:
        settings |= {"causal": causal, "kv_lens": cache_seqlens, "page_table": block_table}
    if indices is not None or is_fp8_kvcache or k_cache.shape[2] == 1:
        cache = _one_head("k_cache", k_cache)
        result, lse = mla(q, cache, **settings, **lists, out=out, return_lse=True)
        return result, heads_first(lse)
    results = [
        mla(queries, cache, **settings, **lists, return_lse=True)
        for queries, cache in zip(q.chunk(k_cache.shape[2], 2), k_cache.unbind(2), strict=True)
    ]
    result, lse = (torch.cat(x, 2) for x in zip(*results, strict=True))
    return result if out is None else out.copy_(result), heads_first(lse)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives out [T, H, d_v], and each row's greatest score and LSE, which leave the sink out."""
    if kv.ndim != 3 or indices.ndim != 3 or kv.shape[1] != 1 or indices.shape[1] != 1:
        raise ValueError(
            f"kv has shape {list(kv.shape)} and indices {list(indices.shape)}; they must be "
            "[N, 1, D] and [T, 1, top]"
        )
    result, greatest, lse = mla_with_statistics(
        q, kv, scale=sm_scale, v_dim=d_v, cache_format=None, indices=indices[:, 0],
        index_lens=topk_length, sinks=attn_sink, with_max=True, out=out,
    )  # fmt: skip
    return result, greatest, lse.masked_fill(lse.isneginf(), torch.inf)


def _one_head(name: str, cache: Tensor) -> Tensor:
    if cache.ndim != 4 or cache.shape[2] != 1:
        raise ValueError(
            f"{name} has shape {list(cache.shape)}; with indices or fp8 it must be "
            "[pages, page_size, 1, D]"
        )
    return cache[:, :, 0].view(torch.uint8) if cache.dtype == torch.int8 else cache[:, :, 0]
