"""The operations as plain float64 NumPy. It shares no code with the kernels, and is slow.

The functions take the arguments of their namesakes, as NumPy arrays or CPU tensors.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .._types import format_name
from ._arrays import Floats, _array, _floats
from ._latent import _mla_as_attention, select_keys

__all__ = [
    "attention",
    "dequantize",
    "gated_norm",
    "kda",
    "merge",
    "mla",
    "select_keys",
    "short_conv",
]

# Bytes of a ggml block, bits per value, and whether it stores a minimum.
_BLOCKS = {
    "q8_0": (34, 8, False),
    "q5_1": (24, 5, True),
    "q5_0": (22, 5, False),
    "q4_1": (20, 4, True),
    "q4_0": (18, 4, False),
}
_FP8 = {"fp8_e4m3": ml_dtypes.float8_e4m3fn, "fp8_e5m2": ml_dtypes.float8_e5m2}
_SCORES_AT_ONCE = 1 << 24


def dequantize(blocks: Any, format: str | None) -> Floats:
    """The values that rows of a cache format stand for."""
    stored = _array(blocks)
    name = None if format is None else format_name("format", format)
    if name in _FP8 and stored.dtype == np.uint8:
        return _floats(stored.view(_FP8[name]))
    if name not in _BLOCKS:
        return _floats(stored)

    size, bits, has_minimum = _BLOCKS[name]
    count = stored.shape[-1] // size
    raw = np.ascontiguousarray(stored).reshape(*stored.shape[:-1], count, size)
    scale, minimum = (_floats(raw[..., at : at + 2].view("<f2")) for at in (0, 2))
    if bits == 8:
        values = scale * raw[..., 2:].view(np.int8)
    else:
        levels = _floats(np.concatenate([raw[..., -16:] & 15, raw[..., -16:] >> 4], axis=-1))
        if bits == 5:
            levels += 16 * np.unpackbits(raw[..., -20:-16], axis=-1, bitorder="little")
        values = scale * levels + minimum if has_minimum else scale * (levels - 2 ** (bits - 1))
    return values.reshape(*stored.shape[:-1], 32 * count)


def _softmax(logits: Floats) -> tuple[Floats, Floats]:
    """Weights and log-sum-exp along the last axis; zeros and -inf where all logits are -inf."""
    top = logits.max(axis=-1, keepdims=True, initial=-np.inf)
    top = np.where(top == -np.inf, 0.0, top)
    weights = np.exp(logits - top)
    total = weights.sum(axis=-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return weights / np.where(total == 0, 1.0, total), (top + np.log(total))[..., 0]


def _exact(x: Floats) -> Floats:
    return x


class _Block(NamedTuple):
    """Some queries of one request, with their heads first: [Hkv, group, queries, ...]."""

    place: tuple[Any, ...]  # in the results
    queries: Floats
    keys: Floats  # [Hkv, 1, keys, channels], like the values
    values: Floats
    scale: float
    scores: Floats  # scaled and capped
    logits: Floats  # with the sink as one more key

    def rows(self, x: Floats) -> Floats:
        """As [queries, H, ...]."""
        return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]).swapaxes(0, 1)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    mask: Any = None,
    cu_seqlens_q: Any = None,
    max_seqlen_q: int | None = None,
    cu_seqlens_k: Any = None,
    max_seqlen_k: int | None = None,
    kv_lens: Any = None,
    page_table: Any = None,
    k_format: str | None = None,
    v_format: str | None = None,
    k_scale: Any = None,
    v_scale: Any = None,
    return_lse: bool = False,
    working_type: Any = None,
) -> Any:
    """Attention in float64. Returns `out`, or `(out, lse)`.

    With `working_type`, a NumPy dtype, every intermediate is rounded to it.
    """
    rounded: Callable[[Floats], Floats] = (
        _exact if working_type is None else lambda x: _floats(x.astype(working_type))
    )
    q = _floats(q)
    out = np.zeros((*q.shape[:-1], dequantize(_array(v)[:0], v_format).shape[-1]))
    lse = np.full(q.shape[:-1], -np.inf)
    for block in _blocks(
        q, k, v, causal=causal, scale=scale, window=window, softcap=softcap, sinks=sinks,
        alibi_slopes=alibi_slopes, mask=mask, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
        max_seqlen_k=max_seqlen_k, kv_lens=kv_lens, page_table=page_table, k_format=k_format,
        v_format=v_format, k_scale=k_scale, v_scale=v_scale, rounded=rounded,
        rounded_scores=rounded,
    ):  # fmt: skip
        weights, row_lse = _softmax(block.logits)
        out[block.place] = block.rows(rounded(rounded(weights[..., :-1]) @ block.values))
        lse[block.place] = block.rows(row_lse)
    return (out, lse) if return_lse else out


def _blocks(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    mask: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_k: int | None = None,
    kv_lens: Any = None,
    page_table: Any = None,
    k_format: str | None = None,
    v_format: str | None = None,
    k_scale: Any = None,
    v_scale: Any = None,
    rounded: Callable[[Floats], Floats] = _exact,
    rounded_scores: Callable[[Floats], Floats] = _exact,
) -> Iterator[_Block]:
    q, k, v = _floats(q), _array(k), _array(v)
    heads, kv_heads, dim = q.shape[-2], k.shape[-2], q.shape[-1]
    group = heads // kv_heads
    batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    left, right = window or (None, None)
    right = 0 if causal else right
    slopes = np.broadcast_to(0.0 if alibi_slopes is None else _floats(alibi_slopes), (batch, heads))
    sink = np.broadcast_to(-np.inf if sinks is None else _floats(sinks), (heads,))
    scale = dim**-0.5 if scale is None else scale

    def key_count(b: int) -> int:
        if kv_lens is not None:
            return int(kv_lens[b])
        if cu_seqlens_k is not None:
            return int(cu_seqlens_k[b + 1]) - int(cu_seqlens_k[b])
        capacity: int = k.shape[1] * (1 if page_table is None else page_table.shape[1])
        return min(capacity, max_seqlen_k or capacity)

    def read(cache: Any, format: str | None, factor: Any, b: int, j: NDArray[Any]) -> Floats:
        """Keys j of request b, as [Hkv, 1, keys, channels]."""
        if page_table is not None:
            rows = cache[_array(page_table)[b, j // cache.shape[1]], j % cache.shape[1]]
        else:
            rows = cache[b, j] if cu_seqlens_k is None else cache[int(cu_seqlens_k[b]) + j]
        factors = _floats(1.0 if factor is None else factor).reshape(-1, 1)
        return rounded(dequantize(rows, format) * factors).transpose(1, 0, 2)[:, None]

    def bias(b: int, i: NDArray[Any], j: NDArray[Any]) -> Floats:
        """The mask of request b as an addend, broadcastable to [H, queries, keys]."""
        part = _array(mask)
        part = part.reshape((1,) * (4 - part.ndim) + part.shape)
        part = part[b if len(part) > 1 else 0]
        part = part[:, i] if part.shape[1] != 1 else part
        part = part[:, :, j] if part.shape[2] != 1 else part
        return np.where(part, 0.0, -np.inf) if part.dtype == bool else _floats(part)

    for b in range(batch):
        own = b if cu_seqlens_q is None else slice(int(cu_seqlens_q[b]), int(cu_seqlens_q[b + 1]))
        queries, keys = len(q[own]), key_count(b)
        # Keys left of every window may hold anything, so they are not read.
        j = np.arange(0 if left is None else max(keys - queries - left, 0), keys if queries else 0)
        key_rows, value_rows = read(k, k_format, k_scale, b, j), read(v, v_format, v_scale, b, j)
        step = max(_SCORES_AT_ONCE // max(heads * len(j), 1), 1)
        for first in range(0, queries, step):
            i = np.arange(first, min(first + step, queries))
            rows = rounded(q[own][i]).transpose(1, 0, 2).reshape(kv_heads, group, len(i), dim)
            scores = (rows @ key_rows.swapaxes(-1, -2)).reshape(heads, len(i), len(j))
            scores = rounded_scores(scores * scale)
            if softcap:
                scores = softcap * np.tanh(scores / softcap)
            capped = scores.reshape(kv_heads, group, len(i), len(j))
            behind = (i + keys - queries)[:, None] - j
            if alibi_slopes is not None:
                scores = scores - slopes[b][:, None, None] * np.abs(behind)
            if mask is not None:
                scores = scores + bias(b, i, j)
            is_seen = (behind <= (np.inf if left is None else left)) & (
                -behind <= (np.inf if right is None else right)
            )
            sink_column = np.broadcast_to(sink[:, None, None], (heads, len(i), 1))
            logits = np.concatenate([np.where(is_seen, scores, -np.inf), sink_column], axis=-1)
            place = (b, i) if cu_seqlens_q is None else (int(cu_seqlens_q[b]) + i,)
            logits = logits.reshape(kv_heads, group, len(i), len(j) + 1)
            yield _Block(place, rows, key_rows, value_rows, scale, capped, logits)


def mla(q: Any, cache: Any, *, scale: float, **arguments: Any) -> Any:
    """Multi-head latent attention in float64. Returns `out`, or `(out, lse)`."""
    plain = _mla_as_attention(q, cache, scale=scale, **arguments)
    wants_lse = plain.pop("return_lse", False)
    out, lse = attention(**plain, return_lse=True)
    out, lse = out.reshape(*q.shape[:-1], out.shape[-1]), lse.reshape(q.shape[:-1])
    return (out, lse) if wants_lse else out


def _sigmoid(x: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -x))


def _log_decays(g: Floats, a_log: Any, dt_bias: Any, lower_bound: float | None) -> Floats:
    """As [B, T, Hv, K or 1]."""
    biased = g if dt_bias is None else g + _floats(dt_bias)
    biased = biased[..., None] if g.ndim == 3 else biased
    if a_log is None:
        return biased
    rate = np.exp(_floats(a_log))[:, None]
    if lower_bound is None:
        return np.asarray(-rate * np.logaddexp(0, biased))
    return lower_bound * _sigmoid(rate * biased)


def _sequences(x: Floats, cu_seqlens: Any) -> list[tuple[int, range]]:
    """Each one's index on the first axis, and its tokens."""
    if cu_seqlens is None:
        return [(b, range(x.shape[1])) for b in range(len(x))]
    return [(0, range(*ends)) for ends in pairwise(_array(cu_seqlens).tolist())]


def _last_accepted(accepted: Any, n: int, most: int) -> int:
    return 0 if accepted is None else min(max(int(accepted[n]), 1), most) - 1


def kda(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    *,
    scale: float | None = None,
    a_log: Any = None,
    dt_bias: Any = None,
    lower_bound: float | None = None,
    beta_logits: bool = False,
    normalize_qk: bool = False,
    initial_state: Any = None,
    final_state: Any = None,
    state_indices: Any = None,
    accepted: Any = None,
    cu_seqlens: Any = None,
    max_seqlen: int | None = None,
) -> tuple[Floats, Floats]:
    """The gated delta rule in float64, token by token. Returns `(out, state)`.

    Nothing is written in place: with `state_indices`, the state is a new `final_state` pool.
    """
    q, k, v = _floats(q), _floats(k), _floats(v)
    heads, value_dim, dim = v.shape[2], v.shape[3], q.shape[3]
    if normalize_qk:
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (np.repeat(x, heads // max(x.shape[2], 1), axis=2) for x in (q, k))
    decay = np.exp(_log_decays(_floats(g), a_log, dt_bias, lower_bound))
    strength = _sigmoid(_floats(beta)) if beta_logits else _floats(beta)
    count = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
    initial = None if initial_state is None else _floats(initial_state)
    final = np.zeros((count, heads, value_dim, dim))
    final = final if state_indices is None else _floats(final_state)
    out = np.zeros(v.shape)

    slots = np.arange(count) if state_indices is None else _array(state_indices)

    for n, (b, tokens) in enumerate(_sequences(q, cu_seqlens)):
        has_drafts = slots.ndim == 2
        slot = slots[n, _last_accepted(accepted, n, slots.shape[1])] if has_drafts else slots[n]
        if slot < 0:
            continue
        state = np.zeros(final.shape[1:]) if initial is None else initial[slot].copy()
        for t in tokens:
            state *= decay[b, t, :, None]
            error = v[b, t, :, :, None] - state @ k[b, t, :, :, None]
            state += strength[b, t, :, None, None] * error * k[b, t, :, None]
            out[b, t] = (state @ q[b, t, :, :, None])[..., 0]
            if has_drafts and (own := slots[n, t - tokens.start]) >= 0:
                final[own] = state
        if not has_drafts:
            final[slot] = state
    return out * (dim**-0.5 if scale is None else scale), final


def _activated(x: Floats, activation: str | None) -> Floats:
    return x if activation is None else _sigmoid(x) * (1 if activation == "sigmoid" else x)


def short_conv(
    x: Any,
    weight: Any,
    state: Any,
    *,
    bias: Any = None,
    state_indices: Any = None,
    has_state: Any = None,
    accepted: Any = None,
    cu_seqlens: Any = None,
    activation: str | None = "silu",
) -> tuple[Floats, Floats | None]:
    """The causal convolution in float64. Returns `(out, state)`, and writes nothing in place."""
    x, weight, pool = _floats(x), _floats(weight), None if state is None else _floats(state)
    out, history = np.zeros(x.shape), weight.shape[1] - 1
    for n, (b, tokens) in enumerate(_sequences(x, cu_seqlens)):
        slot = n if state_indices is None else int(state_indices[n])
        if slot < 0:
            continue
        before = np.zeros((len(weight), history))
        if pool is not None and (has_state is None or has_state[n]):
            oldest = _last_accepted(accepted, n, pool.shape[2] - history + 1)
            before = pool[slot, :, oldest : oldest + history]
        inputs = np.concatenate([before, x[b, tokens].T], axis=1)
        sums = sum(weight[:, i] * inputs[:, i : i + len(tokens)].T for i in range(history + 1))
        out[b, tokens] = _activated(sums + _floats(0 if bias is None else bias), activation)
        if pool is not None and accepted is None:
            pool[slot] = inputs[:, -history:]
        elif pool is not None and tokens:
            pool[slot, :, : inputs.shape[1] - 1] = inputs[:, 1:]
    return out, pool


def _rms_normalized(x: Floats, weight: Any, eps: float) -> Floats:
    return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * _floats(weight))


def gated_norm(
    x: Any, gate: Any, weight: Any, *, activation: str | None = "silu", eps: float = 1e-6
) -> Floats:
    """The gated RMS norm in float64."""
    return _rms_normalized(_floats(x), weight, eps) * _activated(_floats(gate), activation)


def _rotated(
    x: Any, norm: Any, positions: Any, cos: Any, sin: Any, interleaved: bool, eps: float = 1e-6
) -> Floats:
    """What `append_kv` makes of q or k, with each pair of channels as a complex number."""
    x = _floats(x) if norm is None else _rms_normalized(_floats(x), norm, eps)
    if cos is None:
        return _floats(x)
    at, turned = _array(positions), 2 * cos.shape[1]
    turns = np.where(at[:, None] < 0, 1, (_floats(cos) + 1j * _floats(sin))[np.maximum(at, 0)])
    real, imaginary = np.arange(turned).reshape(2, -1, order="F" if interleaved else "C")
    pairs = (x[..., real] + 1j * x[..., imaginary]) * turns[:, None]
    x[..., real], x[..., imaginary] = pairs.real, pairs.imag
    return _floats(x)


def merge(outs: Sequence[Any] | Any, lses: Sequence[Any] | Any) -> tuple[Floats, Floats]:
    """Joins attention results over disjoint sets of keys. Returns `(out, lse)`."""
    part_lses = np.stack([_floats(lse) for lse in lses], axis=-1)
    parts = np.stack([_floats(out) for out in outs], axis=-2)
    weights, lse = _softmax(part_lses)
    parts = np.where(part_lses[..., None] == -np.inf, 0.0, parts)
    return (weights[..., None] * parts).sum(axis=-2), lse
