"""FlashAttention-3's forward interface.

`deterministic` always holds. `pack_gqa` and `scheduler_metadata` choose among FA3's ways to the
same result, and fatattn chooses its own.
"""

from typing import Any

import torch
from torch import Tensor

from fatattn.torch import merge

from ._cache import Cache
from ._conventions import Splits, Window, scores, whole
from ._fa3 import attend, scheduling, widened


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = Splits.DEFAULT,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    return attend(
        q, k, v, qv, (q_descale, k_descale, v_descale), attention_chunk,
        options=scheduling(num_splits, sm_margin), return_lse=return_attn_probs,
        **scores(softmax_scale, causal, window_size, softcap),
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [B, S, 3, H, D], or [B, S, H + 2 Hkv, D] with `num_heads_q`."""
    if qkv.ndim == 5:
        q, k, v = qkv.unbind(2)
    elif num_heads_q is None:
        raise ValueError("num_heads_q must be given, unless qkv is [B, S, 3, H, D]")
    else:
        q, (k, v) = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:].chunk(2, 2)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, sm_margin=sm_margin, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = Splits.DEFAULT,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    return attend(
        q, k, v, qv, (q_descale, k_descale, v_descale), attention_chunk, seqused_q,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, kv_lens=seqused_k,
        max_seqlen_q=whole(max_seqlen_q), max_seqlen_k=whole(max_seqlen_k),
        options=scheduling(num_splits, sm_margin), return_lse=return_attn_probs,
        **scores(softmax_scale, causal, window_size, softcap),
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the cache at `cache_seqlens`, which is not advanced, and attends."""
    rules = scores(softmax_scale, causal, window_size, softcap)
    options = scheduling(num_splits, sm_margin)
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    longest = None if cu_seqlens_q is None else whole(max_seqlen_q)
    cache = Cache(
        batch, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table
    )
    q = cache.append(
        widened(q), widened(k), widened(v), widened(rotary_cos), widened(rotary_sin),
        rotary_interleaved, rules, rotary_seqlens, cu_seqlens_q, cu_seqlens_k_new, attention_chunk,
    )  # fmt: skip
    return attend(
        q, qv=qv, descales=(q_descale, k_descale, v_descale), attention_chunk=attention_chunk,
        cu_seqlens_q=cu_seqlens_q, max_seqlen_q=longest,
        options=options, return_lse=return_softmax_lse, **cache.arguments(), **rules,
    )  # fmt: skip


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    merged, lse = merge(out_partial, lse_partial)
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse


def get_scheduler_metadata(*shapes: Any, **settings: Any) -> Tensor:
    """Empty: fatattn's kernels schedule themselves on the device."""
    return torch.empty(0, dtype=torch.int32)
