"""The custom operators: their schemas, the shapes of their results, and their calls."""

from typing import Any

import torch
from torch import Tensor

import fatattn
from fatattn import _native
from fatattn._types import (
    BLOCK_BYTES,
    BLOCK_CHANNELS,
    DTYPE_NAMES,
    FORMAT_CODES,
    cache_format_code,
    format_name,
)

from ._library import operator

_OPTIONS = "int[]? options=None"
# A schema has no "float or tensor", so a scale that is a tensor takes the plural name.
SCALES = "k_scale", "v_scale", "cache_scale"
_CACHE_FORMAT = "str? cache_format=None, float? cache_scale=None, Tensor? cache_scales=None"
_LISTS = (
    "Tensor? indices=None, Tensor? index_lens=None, Tensor? sinks=None, Tensor? extra_cache=None, "
    "Tensor? extra_indices=None, Tensor? extra_index_lens=None"
)
_FORMATS = (
    "str? k_format=None, str? v_format=None, float? k_scale=None, float? v_scale=None, "
    "Tensor? k_scales=None, Tensor? v_scales=None"
)
_SEQUENCES = (
    "Tensor? cu_seqlens_q=None, SymInt? max_seqlen_q=None, Tensor? kv_lens=None, "
    "Tensor? page_table=None, bool return_lse=False"
)
_KDA_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta"
_KDA_SETTINGS = (
    "float? scale=None, Tensor? a_log=None, Tensor? dt_bias=None, float? lower_bound=None, "
    "bool beta_logits=False, bool normalize_qk=False, Tensor? initial_state=None, "
    "Tensor? state_indices=None, Tensor? cu_seqlens=None, SymInt? max_seqlen=None"
)
_APPEND_INPUTS = "Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots"
_APPEND_SETTINGS = (
    f"{_FORMATS}, {_OPTIONS}, Tensor? positions=None, Tensor? cos=None, Tensor? sin=None, "
    "bool interleaved=False, Tensor? q_norm=None, Tensor? k_norm=None, float eps=1e-6"
)
_ACTIVATION = 'str? activation="silu"'
_CONV_SETTINGS = (
    "Tensor? bias=None, Tensor? state_indices=None, Tensor? has_state=None, Tensor? accepted=None, "
    f"Tensor? cu_seqlens=None, {_ACTIVATION}, {_OPTIONS}"
)


def _with_joined_scales(arguments: dict[str, Any]) -> dict[str, Any]:
    for name in SCALES:
        if (scales := arguments.pop(f"{name}s", None)) is not None:
            arguments[name] = scales
    return arguments


def _channels(stored: Tensor, format: str | None) -> int:
    block_bytes = format and BLOCK_BYTES.get(format_name("the format", format))
    size: int = stored.shape[-1]
    return size // block_bytes * BLOCK_CHANNELS if block_bytes else size


def _empty_results(q: Tensor, channels: int, return_lse: bool) -> tuple[Tensor, Tensor]:
    lse = q.new_empty(q.shape[:-1] if return_lse else 0, dtype=torch.float32)
    return q.new_empty(*q.shape[:-1], channels), lse


def _as_pair(result: Any) -> Any:
    """An operator has a fixed count of results, so an LSE that was not asked for is empty."""
    return (
        result if isinstance(result, tuple) else (result, result.new_empty(0, dtype=torch.float32))
    )


@operator(
    "(Tensor q, Tensor k, Tensor v, bool causal=False, float? scale=None, "
    "SymInt? window_left=None, SymInt? window_right=None, float? softcap=None, Tensor? sinks=None, "
    "Tensor? alibi_slopes=None, Tensor? mask=None, Tensor? cu_seqlens_k=None, "
    f"SymInt? max_seqlen_k=None, {_SEQUENCES}, {_FORMATS}, {_OPTIONS}) -> (Tensor, Tensor)",
    lambda q, v, v_format=None, return_lse=False, **_: _empty_results(
        q, _channels(v, v_format), return_lse
    ),
)
def attention(window_left: Any = None, window_right: Any = None, **arguments: Any) -> Any:
    window = window_left, window_right
    return _as_pair(fatattn.attention(**_with_joined_scales(arguments), window=window))


@operator(
    "(Tensor q, Tensor cache, float scale, Tensor? q_rope=None, Tensor? k_rope=None, "
    f"SymInt v_dim=512, bool causal=True, {_SEQUENCES}, {_OPTIONS}, {_LISTS}, {_CACHE_FORMAT}) "
    "-> (Tensor, Tensor)",
    lambda q, v_dim=512, return_lse=False, **_: _empty_results(q, v_dim, return_lse),
)
def mla(**arguments: Any) -> Any:
    return _as_pair(fatattn.mla(**_with_joined_scales(arguments)))


def _empty_statistics(q: Tensor, with_max: bool) -> tuple[Tensor, Tensor]:
    return _empty_results(q, 0, with_max)[1], _empty_results(q, 0, True)[1]


def mla_with_statistics(
    q: Tensor,
    cache: Tensor,
    scale: float,
    v_dim: int,
    cache_format: str | None,
    with_max: bool,
    out: Tensor | None = None,
    **lists: Tensor | None,
) -> tuple[Any, Tensor, Tensor]:
    """For FlashMLA's interface: with each row's greatest score, and its LSE without the sink."""
    greatest, lse = _empty_statistics(q, with_max)
    out = _native.mla(
        q, cache, scale, None, None, v_dim, False, None, None, None, None,
        *map(lists.get, ("indices", "index_lens", "sinks")), cache_format_code(cache_format), None,
        *map(lists.get, ("extra_cache", "extra_indices", "extra_index_lens")), False,
        greatest if with_max else None, lse, out, None, None,
    )  # fmt: skip
    return out, greatest, lse


@operator(
    f"(Tensor q, Tensor cache, float scale, SymInt v_dim, str? cache_format, bool with_max, "
    f"{_LISTS}) -> (Tensor, Tensor, Tensor)",
    lambda q, v_dim, with_max, **_: (
        _empty_results(q, v_dim, False)[0],
        *_empty_statistics(q, with_max),
    ),
)
def _mla_with_statistics(**arguments: Any) -> Any:
    return mla_with_statistics(**arguments)


@operator(
    f"(Tensor x, Tensor(a!) cache, Tensor slots, Tensor? k_rope=None, {_CACHE_FORMAT}, {_OPTIONS}) "
    "-> ()",
    lambda **_: None,
)
def append_latent(**arguments: Any) -> None:
    fatattn.append_latent(**_with_joined_scales(arguments))


@operator(
    "(Tensor q, Tensor weights, Tensor pool, SymInt top, Tensor page_table, Tensor kv_lens, "
    f"Tensor? cu_seqlens_q=None, SymInt? max_seqlen_q=None, {_OPTIONS}) -> Tensor",
    lambda q, top, **_: q.new_empty(*q.shape[:-2], top, dtype=torch.int32),
)
def select_keys(**arguments: Any) -> Any:
    return fatattn.select_keys(**arguments)


def _fake_kda(k: Tensor, v: Tensor, cu_seqlens: Tensor | None = None, **_: Any) -> Any:
    sequences = v.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    state = v.new_empty(sequences, *v.shape[2:], k.shape[-1], dtype=torch.float32)
    return v.new_empty(v.shape), state


@operator(f"({_KDA_INPUTS}, {_KDA_SETTINGS}, {_OPTIONS}) -> (Tensor, Tensor)", _fake_kda)
def kda(**arguments: Any) -> Any:
    return fatattn.kda(**arguments)


# `in_place` stands for initial_state=final_state, which as two arguments would cost a copy.
@operator(
    f"({_KDA_INPUTS}, Tensor(a!) final_state, bool in_place=False, {_KDA_SETTINGS}, {_OPTIONS}, "
    "Tensor? accepted=None) -> Tensor",
    lambda v, **_: v.new_empty(v.shape),
)
def kda_into(in_place: bool = False, **arguments: Any) -> Any:
    if in_place:
        arguments["initial_state"] = arguments["final_state"]
    return fatattn.kda(**arguments)[0]


def _like_x(x: Tensor, **_: Any) -> Tensor:
    return x.new_empty(x.shape)


@operator(f"(Tensor x, Tensor weight, {_CONV_SETTINGS}) -> Tensor", _like_x)
def short_conv(**arguments: Any) -> Any:
    return fatattn.short_conv(state=None, **arguments)


@operator(f"(Tensor x, Tensor weight, Tensor(a!) state, {_CONV_SETTINGS}) -> Tensor", _like_x)
def short_conv_into(**arguments: Any) -> Any:
    return fatattn.short_conv(**arguments)


@operator(
    f"(Tensor x, Tensor gate, Tensor weight, {_ACTIVATION}, float eps=1e-6, {_OPTIONS}) -> Tensor",
    _like_x,
)
def gated_norm(**arguments: Any) -> Any:
    return fatattn.gated_norm(**arguments)


@operator(f"({_APPEND_INPUTS}, {_APPEND_SETTINGS}) -> ()", lambda **_: None)
def append_kv(**arguments: Any) -> None:
    fatattn.append_kv(**_with_joined_scales(arguments))


# In PyTorch 2.11, an argument that is written can have no default.
@operator(f"({_APPEND_INPUTS}, Tensor(c!) q, {_APPEND_SETTINGS}) -> ()", lambda **_: None)
def append_kv_with_q(**arguments: Any) -> None:
    fatattn.append_kv(**_with_joined_scales(arguments))


def _fake_quantize(x: Tensor, format: str, **_: Any) -> Tensor:
    name = format_name("format", format)
    if name not in BLOCK_BYTES:
        return x.new_empty(x.shape, dtype=getattr(torch, DTYPE_NAMES[FORMAT_CODES[name]]))
    row_bytes = x.shape[-1] // BLOCK_CHANNELS * BLOCK_BYTES[name]
    return x.new_empty(*x.shape[:-1], row_bytes, dtype=torch.uint8)


@operator(f"(Tensor x, str format, {_OPTIONS}) -> Tensor", _fake_quantize)
def quantize(**arguments: Any) -> Any:
    return fatattn.quantize(**arguments)


@operator(
    f"(Tensor blocks, str format, ScalarType? dtype=None, {_OPTIONS}) -> Tensor",
    lambda blocks, format, dtype=None, **_: blocks.new_empty(
        *blocks.shape[:-1], _channels(blocks, format), dtype=dtype or torch.float32
    ),
)
def dequantize(**arguments: Any) -> Any:
    return fatattn.dequantize(**arguments)


@operator(
    f"(Tensor outs, Tensor lses, {_OPTIONS}) -> (Tensor, Tensor)",
    lambda outs, **_: _empty_results(outs[0], outs.shape[-1], True),
)
def merge(**arguments: Any) -> Any:
    return fatattn.merge(**arguments)
