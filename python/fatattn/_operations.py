"""The operations. Checks of shapes, types and values are the C library's; these only pass on."""

import reprlib
from collections.abc import Sequence
from typing import Any

from . import _native
from ._frameworks import Array, framework_of, on_stream
from ._options import Options
from ._types import FORMAT_CODES, cache_format_code, format_code

_MAX_MERGE_STACKS = 32
_ACTIVATIONS = {"silu": 1, "swish": 1, "sigmoid": 2, None: 3}


def flag(name: str, value: Any) -> bool:
    """Text and containers are true whenever they are not empty, even "False"."""
    if value is True or value is False:
        return value
    if isinstance(value, str | bytes) or not hasattr(value, "__bool__"):
        raise TypeError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def window_sides(window: Any) -> tuple[Any, Any]:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be (left, right), with None for an open side, not {window!r}")
    return window[0], window[1]


def activation_code(activation: Any) -> int:
    name = activation.strip().lower() if isinstance(activation, str) else activation
    if not isinstance(name, str | None) or name not in _ACTIVATIONS:
        raise ValueError(
            f"activation is {reprlib.repr(activation)}; it must be 'silu', 'sigmoid' or None"
        )
    return _ACTIVATIONS[name]


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    alibi_slopes: Array | None = None,
    mask: Array | None = None,
    cu_seqlens_q: Array | None = None,
    max_seqlen_q: int | None = None,
    cu_seqlens_k: Array | None = None,
    max_seqlen_k: int | None = None,
    kv_lens: Array | None = None,
    page_table: Array | None = None,
    k_format: str | None = None,
    v_format: str | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    workspace: Array | None = None,
    stream: Any = None,
    options: Options | None = None,
) -> Any:
    """Softmax attention for prefill, decode and mixed batches. Returns `out`, or `(out, lse)`.

    q: [B, Sq, H, D], or [T, H, D] with `cu_seqlens_q`.
    k, v: [B, Sk, Hkv, D]; [T, Hkv, D] with `cu_seqlens_k`; or pools [pages, page_size, Hkv, D]
        with `page_table` [B, max_pages]. `kv_lens` [B] says how many keys count.

    Query i stands at position p = i + Sk - Sq. `causal` keeps keys j <= p, and
    `window=(left, right)` keeps p - left <= j <= p + right. The score is `scale * q.k`, then
    `softcap * tanh(score / softcap)`, minus `alibi_slopes * |p - j|`, plus `mask`. `sinks` [H] is
    one more logit, with no value. A row that sees no key gives zeros.
    """
    left, right = (None, None) if window is None else window_sides(window)
    run = _native.attention if stream is None else on_stream(stream, q, _native.attention)
    return run(
        q, k, v, flag("causal", causal), scale, left, right, softcap, sinks, alibi_slopes, mask,
        cu_seqlens_q, max_seqlen_q, cu_seqlens_k, max_seqlen_k, kv_lens, page_table,
        0 if k_format is None else format_code("k_format", k_format),
        0 if v_format is None else format_code("v_format", v_format),
        k_scale, v_scale, flag("return_lse", return_lse), out, workspace, options,
    )  # fmt: skip


def mla(
    q: Array,
    cache: Array,
    *,
    scale: float,
    q_rope: Array | None = None,
    k_rope: Array | None = None,
    v_dim: int = 512,
    causal: bool = True,
    cu_seqlens_q: Array | None = None,
    max_seqlen_q: int | None = None,
    kv_lens: Array | None = None,
    page_table: Array | None = None,
    indices: Array | None = None,
    index_lens: Array | None = None,
    sinks: Array | None = None,
    cache_format: str | None = None,
    cache_scale: float | Array | None = None,
    extra_cache: Array | None = None,
    extra_indices: Array | None = None,
    extra_index_lens: Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    workspace: Array | None = None,
    stream: Any = None,
    options: Options | None = None,
) -> Any:
    """Multi-head latent attention over one shared cache. Returns `out`, or `(out, lse)`.

    q: [B, Sq, H, 576], or [T, H, 576] with `cu_seqlens_q`.
    cache: [B, Sk, 576], or [pages, page_size, 576] with `page_table`. Its first `v_dim` channels
        are also the values. It may be e4m3, with `cache_scale`, or uint8 in a packed
        `cache_format`: "fp8_ds_mla" or "fp8_ds_v4".
    With `q_rope` and `k_rope`, the last 64 channels come in those arrays instead.

    With `indices`, int32 [B, Sq, top] or [T, top], each query sees only the slots that it lists,
    up to `index_lens`. Entries outside the cache are skipped. `extra_*` is a second such list.
    """
    run = _native.mla if stream is None else on_stream(stream, q, _native.mla)
    return run(
        q, cache, scale, q_rope, k_rope, v_dim, flag("causal", causal), cu_seqlens_q, max_seqlen_q,
        kv_lens, page_table, indices, index_lens, sinks, cache_format_code(cache_format),
        cache_scale, extra_cache, extra_indices, extra_index_lens, flag("return_lse", return_lse),
        None, None, out, workspace, options,
    )  # fmt: skip


def append_latent(
    x: Array,
    cache: Array,
    slots: Array,
    *,
    k_rope: Array | None = None,
    cache_format: str | None = None,
    cache_scale: float | Array | None = None,
    stream: Any = None,
    options: Options | None = None,
) -> Any:
    """Writes token t of `x` [T, D] to slot `slots[t]` of a cache for `mla` or `select_keys`.

    With `k_rope` [T, R], the last channels come in that array. A negative slot is skipped.
    """
    run = _native.append_latent if stream is None else on_stream(stream, x, _native.append_latent)
    return run(x, cache, slots, k_rope, cache_format_code(cache_format), cache_scale, options)


def select_keys(
    q: Array,
    weights: Array,
    pool: Array,
    *,
    top: int,
    page_table: Array,
    kv_lens: Array,
    cu_seqlens_q: Array | None = None,
    max_seqlen_q: int | None = None,
    out: Array | None = None,
    workspace: Array | None = None,
    stream: Any = None,
    options: Options | None = None,
) -> Array:
    """The slots of each query's `top` best keys, in rising position and then -1, for `mla`.

    q: e4m3 [B, Sq, H, 128], or [T, H, 128] with `cu_seqlens_q`. weights: fp32 [B, Sq, H].
    pool: [pages, page_size, 132] in "fp8_ds_index".

    Key j scores its scale times the sum over h of weights[h] * max(0, q[h].k[j]). With `kv_lens`
    [B], query i sees the first kv_lens - Sq + i + 1 keys; with one length for each, that many.
    """
    run = _native.select_keys if stream is None else on_stream(stream, q, _native.select_keys)
    return run(
        q, weights, pool, top, page_table, kv_lens, cu_seqlens_q, max_seqlen_q, out, workspace,
        options,
    )  # fmt: skip


def kda(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
    beta_logits: bool = False,
    normalize_qk: bool = False,
    initial_state: Array | None = None,
    final_state: Array | None = None,
    state_indices: Array | None = None,
    accepted: Array | None = None,
    cu_seqlens: Array | None = None,
    max_seqlen: int | None = None,
    out: Array | None = None,
    workspace: Array | None = None,
    stream: Any = None,
    options: Options | None = None,
) -> Any:
    """The gated delta rule of Kimi Delta Attention and Gated DeltaNet. Returns `(out, state)`.

    q, k: [B, T, H, K]. v: [B, T, Hv, V]. beta: [B, T, Hv]. g: [B, T, Hv, K], or [B, T, Hv].
    States are [N, Hv, V, K], or pools with `state_indices`; `final_state` may be `initial_state`.

    Per token: S = S diag(exp(a)); S = S + beta (v - S k) k^T; out = scale S q. The log-decay a is
    `g`, or with `a_log`, -exp(a_log) softplus(g + dt_bias), or with `lower_bound` as well,
    lower_bound sigmoid(exp(a_log) (g + dt_bias)).

    With `state_indices` [N, T], sequence n starts from slot [n, accepted[n] - 1], and its state
    after token t goes to slot [n, t].
    """
    run = _native.kda if stream is None else on_stream(stream, q, _native.kda)
    return run(
        q, k, v, g, beta, scale, a_log, dt_bias, lower_bound,
        flag("beta_logits", beta_logits), flag("normalize_qk", normalize_qk),
        initial_state, final_state, state_indices, accepted, cu_seqlens, max_seqlen, out, workspace,
        options,
    )  # fmt: skip


def short_conv(
    x: Array,
    weight: Array,
    state: Array | None,
    *,
    bias: Array | None = None,
    state_indices: Array | None = None,
    has_state: Array | None = None,
    accepted: Array | None = None,
    cu_seqlens: Array | None = None,
    activation: str | None = "silu",
    out: Array | None = None,
    stream: Any = None,
    options: Options | None = None,
) -> Array:
    """The causal convolution before the delta rule, of x [B, T, C] with `weight` [C, W].

    `state` [N, C, W - 1] holds the inputs before x, oldest first, and is updated in place. It is a
    pool with `state_indices`, and has W + T - 2 columns with `accepted`.
    """
    run = _native.short_conv if stream is None else on_stream(stream, x, _native.short_conv)
    return run(
        x, weight, state, bias, state_indices, has_state, accepted, cu_seqlens,
        activation_code(activation), out, options,
    )  # fmt: skip


def gated_norm(
    x: Array,
    gate: Array,
    weight: Array,
    *,
    activation: str | None = "silu",
    eps: float = 1e-6,
    out: Array | None = None,
    stream: Any = None,
    options: Options | None = None,
) -> Array:
    """x / sqrt(mean(x^2) + eps) * weight * activation(gate), along the last axis."""
    run = _native.gated_norm if stream is None else on_stream(stream, x, _native.gated_norm)
    return run(x, gate, weight, activation_code(activation), eps, out, options)


def append_kv(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    k_format: str | None = None,
    v_format: str | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    q: Array | None = None,
    positions: Array | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    interleaved: bool = False,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    eps: float = 1e-6,
    stream: Any = None,
    options: Options | None = None,
) -> Any:
    """Writes token t of `k` and `v` [T, Hkv, D] to slot `slots[t]` of the caches' first two axes.

    Values are divided by the scale, rounded to nearest and saturated. A negative slot is skipped.

    Before that, each head of k, and of `q` [T, H, D] in place, may get an RMS norm with the weights
    `k_norm` and `q_norm`, and then turn by row `positions[t]` of `cos` and `sin`.
    """
    run = _native.append_kv if stream is None else on_stream(stream, k, _native.append_kv)
    return run(
        k, v, k_cache, v_cache, slots,
        0 if k_format is None else format_code("k_format", k_format),
        0 if v_format is None else format_code("v_format", v_format),
        k_scale, v_scale, q, positions, cos, sin, flag("interleaved", interleaved), q_norm, k_norm,
        eps, options,
    )  # fmt: skip


def quantize(
    x: Array,
    format: str,
    *,
    out: Array | None = None,
    stream: Any = None,
    options: Options | None = None,
) -> Array:
    """Converts the last axis to a cache format. Blocks come as uint8 rows of ggml's exact bytes."""
    run = _native.quantize if stream is None else on_stream(stream, x, _native.quantize)
    return run(x, format_code("format", format), out, options)


def dequantize(
    blocks: Array,
    format: str,
    dtype: Any = None,
    *,
    out: Array | None = None,
    stream: Any = None,
    options: Options | None = None,
) -> Array:
    """The values that rows of a cache format stand for, as fp32 unless `dtype` says otherwise."""
    code = 0 if dtype is None else format_code("dtype", dtype)
    if code > FORMAT_CODES["bf16"]:
        raise TypeError(f"dtype is {dtype!r}; it must be float32, float16 or bfloat16")
    run = _native.dequantize if stream is None else on_stream(stream, blocks, _native.dequantize)
    return run(blocks, format_code("format", format), code, out, options)


def _merge(outs: Any, lses: Any, out: Array | None, options: Options | None) -> Any:
    if not isinstance(outs, Sequence) and not isinstance(lses, Sequence):
        return _native.merge([outs], [lses], True, out, options)
    outs, lses = list(outs), list(lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"merge needs one lse for each of one or more outs, not {len(lses)} for {len(outs)}"
        )
    framework = framework_of(outs[0])
    if framework and len(outs) > _MAX_MERGE_STACKS:
        return _native.merge([framework.stack(outs)], [framework.stack(lses)], True, out, options)
    return _native.merge(outs, lses, False, out, options)


def merge(
    outs: Sequence[Array] | Array,
    lses: Sequence[Array] | Array,
    *,
    out: Array | None = None,
    stream: Any = None,
    options: Options | None = None,
) -> Any:
    """Joins attention results over disjoint sets of keys. Returns `(out, lse)`.

    The parts come as sequences, or stacked along a first axis. Give `sinks` to only one of them.
    """
    first = outs[0] if isinstance(outs, Sequence) and outs else outs
    run = _merge if stream is None else on_stream(stream, first, _merge)
    return run(outs, lses, out, options)
