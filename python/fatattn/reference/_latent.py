"""Latent caches, lists of their slots, and the indexer that makes those lists."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.typing import NDArray

from .._types import cache_format_name
from ._arrays import Floats, _array, _floats

# Of a token: its e4m3 channels, those that share a scale, and its bytes among the page's first.
_PACKED = {
    "fp8_ds_mla": (512, 128, 656),
    "fp8_ds_v4": (448, 64, 576),
    "fp8_ds_index": (128, 128, 128),
}


def _bytes(x: Any) -> NDArray[np.uint8]:
    if hasattr(x, "detach"):
        import torch

        x = x.view(torch.uint8)
    return _array(x).view(np.uint8)


def _unpacked(cache: Any, name: str) -> tuple[Floats, Floats, Floats]:
    """The e4m3 channels, their scales and the bf16 channels, each as [pages, page_size, ...]."""
    pages, size, token_bytes = cache.shape
    narrow, _, head_bytes = _PACKED[name]
    flat = _bytes(cache).reshape(pages, size * token_bytes)
    heads = flat[:, : size * head_bytes].reshape(pages, size, head_bytes)
    tails = flat[:, size * head_bytes :].reshape(pages, size, token_bytes - head_bytes)
    if name == "fp8_ds_v4":
        scales, wide = 2 ** (_floats(tails[..., :7]) - 127), heads[..., 448:]
    else:
        stored = heads[..., 512:528] if name == "fp8_ds_mla" else tails
        scales, wide = _floats(stored.copy().view("<f4")), heads[..., 528:]
    return (
        _floats(heads[..., :narrow].view(float8_e4m3fn)),
        scales,
        _floats(wide.copy().view(bfloat16)),
    )


def _latent_values(cache: Any, cache_format: Any = None, cache_scale: Any = None) -> NDArray[Any]:
    name = None if cache_format is None else cache_format_name(cache_format)
    if name in _PACKED:
        narrow, scales, wide = _unpacked(cache, name)
        with np.errstate(invalid="ignore"):
            return np.concatenate([narrow * scales.repeat(_PACKED[name][1], -1), wide], -1)
    values = _array(cache)
    values = values.view(float8_e4m3fn) if values.dtype == np.uint8 else values
    return values if cache_scale is None else _floats(values) * _floats(cache_scale).item()


def _packed(x: Any, name: str) -> NDArray[np.uint8]:
    """Pages of values [pages, page_size, D], as `append_latent` writes them."""
    values, (narrow, group, _) = _array(x).astype(np.float32), _PACKED[name]
    pages, size = values.shape[:2]
    groups = values[..., :narrow].reshape(pages, size, narrow // group, group)
    greatest, floor = np.abs(groups).max(-1, keepdims=True), np.float32(1e-4)
    least = (
        np.maximum(greatest / 448, floor)
        if name == "fp8_ds_mla"
        else np.maximum(greatest, floor) / 448
    )
    exponents = np.ceil(np.log2(_floats(least)))
    stored = (
        (groups / 2**exponents).astype(float8_e4m3fn).reshape(pages, size, narrow).view(np.uint8)
    )
    wide = values[..., narrow:].astype(bfloat16).view(np.uint8)
    scales = (2 ** exponents[..., 0]).astype("<f4").view(np.uint8)
    if name == "fp8_ds_mla":
        return np.concatenate([stored, scales, wide], -1)
    if name == "fp8_ds_v4":
        scales = np.pad((exponents[..., 0] + 127).astype(np.uint8), [(0, 0), (0, 0), (0, 1)])
    parts = np.concatenate([stored, wide], -1), scales
    flat = np.concatenate([part.reshape(pages, size * part.shape[2]) for part in parts], -1)
    return flat.reshape(pages, size, sum(part.shape[2] for part in parts))


def _queries(shape: tuple[int, ...], cu_seqlens_q: Any) -> Iterator[tuple[int, int, int]]:
    """For each query of a sequence: its number among all, its request, and the queries after it."""
    offsets = np.arange(shape[0] + 1) * (shape[1] if len(shape) == 4 else 1)
    for request, (first, end) in enumerate(
        pairwise(offsets if cu_seqlens_q is None else _array(cu_seqlens_q))
    ):
        yield from ((row, request, int(end) - 1 - row) for row in range(first, end))


def _is_per_request(lengths: NDArray[Any], q: Any, cu_seqlens_q: Any) -> bool:
    return lengths.shape == (len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1,)


def _mla_as_attention(
    q: Any,
    cache: Any,
    q_rope: Any = None,
    k_rope: Any = None,
    v_dim: int = 512,
    indices: Any = None,
    index_lens: Any = None,
    cache_format: Any = None,
    cache_scale: Any = None,
    extra_cache: Any = None,
    extra_indices: Any = None,
    extra_index_lens: Any = None,
    **others: Any,
) -> dict[str, Any]:
    """With lists, q is packed, and each query is a request."""
    q = _array(q) if q_rope is None else np.concatenate([_array(q), _array(q_rope)], -1)
    parts = [_latent_values(x, cache_format, cache_scale) for x in (cache, k_rope) if x is not None]
    k = np.concatenate(parts, -1) if len(parts) > 1 else parts[0]
    if indices is None:
        return {"q": q, "k": k[:, :, None], "v": k[:, :, None, :v_dim], "causal": True, **others}

    sources = [(k, indices, index_lens)]
    if extra_cache is not None:
        extra = _latent_values(extra_cache, cache_format, cache_scale)
        sources.append((extra, extra_indices, extra_index_lens))
    offsets = others.get("cu_seqlens_q")
    queries = list(_queries(q.shape, offsets))
    rows, counts = [k[:0, :0].reshape(0, k.shape[2])], np.zeros(len(queries) + 1, int)
    for at, (row, request, _) in enumerate(queries):
        for values, lists, lengths in sources:
            slots = _array(lists)[np.unravel_index(row, lists.shape[:-1])]
            if lengths is not None:
                is_per_request = _is_per_request(_array(lengths), q, offsets)
                slots = slots[: max(_array(lengths).flat[request if is_per_request else row], 0)]
            slots = slots[(slots >= 0) & (slots < values.shape[0] * values.shape[1])]
            rows.append(values[slots // max(values.shape[1], 1), slots % max(values.shape[1], 1)])
            counts[at + 1] += len(slots)
    k = np.concatenate(rows)[:, None]
    return others | {
        "q": q.reshape(np.prod(q.shape[:-2]), *q.shape[-2:]),
        "k": k,
        "v": k[..., :v_dim],
        "causal": False,
        "cu_seqlens_q": np.arange(len(counts)) + (queries[0][0] if queries else 0),
        "cu_seqlens_k": np.cumsum(counts),
    }


def _index_scores(
    q: Any, weights: Any, pool: Any, page_table: Any, kv_lens: Any, cu_seqlens_q: Any = None
) -> Iterator[tuple[tuple[Any, ...], NDArray[Any], Floats, Floats]]:
    """Each query's place, and its keys' slots, scores and sums of the terms' sizes."""
    keys, scales, _ = _unpacked(pool, "fp8_ds_index")
    queries, table, lengths = (
        _floats(_bytes(q).view(float8_e4m3fn)),
        _array(page_table),
        _array(kv_lens),
    )
    size, is_per_request = pool.shape[1], _is_per_request(lengths, q, cu_seqlens_q)
    for row, request, later in _queries(q.shape, cu_seqlens_q):
        place = np.unravel_index(row, q.shape[:-2])
        seen = np.arange(lengths[request] - later if is_per_request else lengths.flat[row])
        at = table[request, seen // size], seen % size
        own, factors = _floats(weights[place]), scales[at][:, 0]
        with np.errstate(invalid="ignore"):
            scores = np.maximum(keys[at] @ queries[place].T, 0) @ own * factors
            sizes = np.abs(keys[at]) @ (np.abs(own) @ np.abs(queries[place])) * np.abs(factors)
        yield place, at[0] * size + at[1], scores, sizes


def select_keys(
    q: Any,
    weights: Any,
    pool: Any,
    *,
    top: int,
    page_table: Any,
    kv_lens: Any,
    cu_seqlens_q: Any = None,
    max_seqlen_q: int | None = None,
) -> NDArray[np.int32]:
    """The slots of each query's best keys, by scores in float64."""
    out = np.full((*q.shape[:-2], top), -1, np.int32)
    for place, slots, scores, _ in _index_scores(
        q, weights, pool, page_table, kv_lens, cu_seqlens_q
    ):
        best = np.sort(np.argsort(-scores, kind="stable")[:top])  # NumPy sorts NaN last
        out[place][: len(best)] = slots[best]
    return out
