"""The attention function that a model calls."""

from typing import Any

import torch
from torch import Tensor

from .._errors import UnsupportedError, refuse_argument
from ..torch import attention
from ..torch._sdpa import autocast
from ._batching import append_step, window_of
from ._cache import Stored
from ._masks import style_of

_REFUSED = {
    "cache": "this release's continuous batching has its own attention functions",
    "block_indices": "fatattn has no block-sparse attention",
    "head_mask": "fatattn never forms the attention weights",
}
_FEWEST_QUERIES_TO_SKIP_FOR = 64


def _hiding(mask: Tensor) -> Tensor:
    """The same weights, but with -inf for eager's lowest float, so that tiles can be skipped."""
    lowest = torch.finfo(mask.dtype).min
    return mask.masked_fill((mask == lowest) & (mask.amax(-1, True) > lowest / 2), -torch.inf)


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias


def _selection(indices: Tensor, keys: int) -> Tensor:
    """The mask of the keys that `indices`, [B, (H,) Sq, chosen], names. -1 names none."""
    places = torch.where((indices < 0) | (indices > keys), keys, indices).long()
    chosen = places.new_zeros(*places.shape[:-1], keys + 1, dtype=torch.bool)
    chosen = chosen.scatter(-1, places, True)[..., :keys]
    return chosen[:, None] if chosen.ndim == 3 else chosen


def _with_selection(mask: Tensor | None, chosen: Tensor) -> Tensor:
    if mask is None:
        return chosen
    if mask.dtype == torch.bool:
        return mask & chosen
    return mask.masked_fill(~chosen, torch.finfo(mask.dtype).min)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor | Stored,
    value: Tensor | Stored,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: Any = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if dropout:
        refuse_argument("dropout", "fatattn is for inference; call model.eval()")
    if others.get("output_attentions"):
        refuse_argument("output_attentions", "fatattn never forms the attention weights")
    for name, reason in _REFUSED.items():
        if others.get(name) is not None:
            refuse_argument(name, reason)

    scores: dict[str, Any] = {"scale": scaling, "softcap": softcap}
    if isinstance(key, Stored):
        (query,) = autocast(query)
        q, k, v = query.transpose(1, 2), key.rows, value.rows
        scores |= {"kv_lens": key.lengths, "k_format": key.format, "v_format": value.format}
    else:
        q, k, v = (x.transpose(1, 2) for x in autocast(query, key, value))
    if q.shape[0] != k.shape[0]:  # learned queries, which the whole batch shares
        q = q.expand(k.shape[0], -1, -1, -1)
    sinks = others.get("sinks") if s_aux is None else s_aux
    mask = attention_mask
    if mask is not None and mask.shape[-1] > k.shape[1]:
        mask = mask[..., : k.shape[1]]
    # Some releases put the selection in the mask only for implementations that they know by name.
    if (indices := others.get("indices")) is not None:
        mask = _with_selection(mask, _selection(indices, k.shape[1]))
    if mask is not None and mask.is_floating_point() and q.shape[1] >= _FEWEST_QUERIES_TO_SKIP_FOR:
        mask = _hiding(mask)
    scores["mask"] = mask if position_bias is None else _with_bias(mask, position_bias)
    # Over our cache, a mask with one row for all queries may hold only the padding.
    if isinstance(key, Stored) and (attention_mask is None or attention_mask.shape[2] == 1):
        if q.shape[1] > 1 and not (
            getattr(module, "is_causal", True) if is_causal is None else is_causal
        ):
            raise UnsupportedError("fatattn's Cache is for causal layers, but this one is not")
        scores |= {"causal": True, "window": key.window and (key.window - 1, 0)}
        return _with_sinks(q, k, v, sinks, scores), None
    # As in eager attention, a mask says everything: causality and windows too.
    if attention_mask is not None:
        return _with_sinks(q, k, v, sinks, scores), None

    if sliding_window is None and "read_index" in others:  # continuous batching
        sliding_window = window_of(module)
    if sliding_window is not None:
        sides = (sliding_window - 1,) * 2 if isinstance(sliding_window, int) else sliding_window
        scores["window"] = tuple(None if side < 0 else side for side in sides)
    if is_causal is None:
        is_causal = style_of(type(module).__module__) != "eager" and getattr(
            module, "is_causal", True
        )
    scores["causal"] = is_causal
    if others.get("block_table") is not None:
        scores |= append_step(k[0], v[0], others)
        pools = others["k_cache"], others["v_cache"]
        return _with_sinks(q.transpose(0, 1), *pools, sinks, scores).transpose(0, 1), None
    if others.get("cu_seq_lens_q") is not None:
        scores |= {"cu_seqlens_q": others["cu_seq_lens_q"], "cu_seqlens_k": others["cu_seq_lens_k"]}
        hints = {f"max_seqlen_{x}": others.get(f"max_length_{x}") for x in "qk"}
        scores |= {name: hint for name, hint in hints.items() if isinstance(hint, int)}
    return _with_sinks(q, k, v, sinks, scores), None


def _with_sinks(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scores: Any) -> Tensor:
    """`sinks` is [H], or one for each query, as [B, H, Sq, 1]."""
    is_packed = "cu_seqlens_q" in scores
    inputs = (x.flatten(0, 1) if is_packed else x for x in (q, k, v))
    if sinks is None or sinks.ndim == 1:
        out = attention(*inputs, sinks=sinks, **scores)
        return out.view(*q.shape[:3], out.shape[-1])
    out, lse = attention(*inputs, return_lse=True, **scores)
    share = torch.sigmoid(lse.view(*q.shape[:3], 1) - sinks.transpose(1, 2))
    return (out.view(*q.shape[:3], out.shape[-1]) * share).to(out.dtype)
