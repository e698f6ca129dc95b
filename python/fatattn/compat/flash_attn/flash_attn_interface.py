"""The attention functions. `deterministic` always holds."""

from typing import Any

from torch import Tensor

from fatattn._errors import refuse_argument

from .._cache import Cache
from .._conventions import Window, heads_first, padded_attention, scores, split_options, whole


def _attend(*qkv: Tensor, dropout_p: float, return_attn_probs: bool, **arguments: Any) -> Any:
    if dropout_p:
        refuse_argument("dropout_p", "fatattn is for inference")
    out, lse = padded_attention(*qkv, return_lse=return_attn_probs, **arguments)
    # The third result is filled only with dropout.
    return (out, heads_first(lse), out.new_empty(0)) if return_attn_probs else out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    return _attend(
        q, k, v, dropout_p=dropout_p, return_attn_probs=return_attn_probs,
        alibi_slopes=alibi_slopes, **scores(softmax_scale, causal, window_size, softcap),
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    keys = {"cu_seqlens_k": cu_seqlens_k}
    if block_table is not None:
        keys = {"page_table": block_table, "kv_lens": cu_seqlens_k.diff()}
    return _attend(
        q, k, v, dropout_p=dropout_p, return_attn_probs=return_attn_probs,
        cu_seqlens_q=cu_seqlens_q, max_seqlen_q=whole(max_seqlen_q),
        max_seqlen_k=whole(max_seqlen_k), alibi_slopes=alibi_slopes, **keys,
        **scores(softmax_scale, causal, window_size, softcap),
    )  # fmt: skip


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """qkv is [B, S, 3, H, D]. The other arguments are flash_attn_func's."""
    return flash_attn_func(*qkv.unbind(-3), *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """kv is [B, S, 2, Hkv, D]."""
    return flash_attn_func(q, *kv.unbind(-3), *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """qkv is [T, 3, H, D]. The other arguments are flash_attn_varlen_func's."""
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    q, k, v = qkv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, *lengths, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """kv is [T, 2, Hkv, D]."""
    return flash_attn_varlen_func(q, *kv.unbind(-3), *args, **kwargs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the cache at `cache_seqlens`, which is not advanced, and attends."""
    rules = scores(softmax_scale, causal, window_size, softcap)
    options = split_options("num_splits", num_splits)
    cache = Cache(
        q.shape[0], k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table
    )
    q = cache.append(q, k, v, rotary_cos, rotary_sin, rotary_interleaved, rules)
    out, lse = padded_attention(
        q, **cache.arguments(), **rules, alibi_slopes=alibi_slopes, options=options,
        return_lse=return_softmax_lse,
    )  # fmt: skip
    return (out, heads_first(lse)) if return_softmax_lse else out
