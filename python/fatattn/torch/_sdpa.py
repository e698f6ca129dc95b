"""Attention with PyTorch's layout, [batch, heads, tokens, channels], and its causal rule."""

from typing import Any

import torch
from torch import Tensor

from fatattn._errors import refuse_argument
from fatattn._operations import flag

from ._functions import attention


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    device = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return tensors
    return tuple(x.to(torch.get_autocast_dtype(device)) for x in tensors)


def _top_left_causal(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **arguments: Any) -> Any:
    """`attention`, in which query i sees keys 0 to i."""
    queries, keys = q.shape[1], k.shape[1]
    if queries > keys:
        return attention(q, k, v, mask=mask, window=(None, queries - keys), **arguments)
    if queries < keys:
        k, v, mask = k[:, :queries], v[:, :queries], None if mask is None else mask[..., :queries]
    return attention(q, k, v, mask=mask, causal=True, **arguments)


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ValueError("query, key and value each need at least the axes [tokens, channels]")
    heads = [x.shape[-3] if x.ndim > 2 else 1 for x in (query, key, value)]
    if not enable_gqa and any(count not in (1, max(heads)) for count in heads):
        raise ValueError(f"query, key and value have {heads} heads, which needs enable_gqa=True")


def _four_axes(x: Tensor, batch: Any) -> Tensor:
    x = x if x.ndim > 2 else x[(None,) * (3 - x.ndim)]
    if x.shape[:-3] != batch:
        x = x.expand(*batch, *x.shape[-3:])
    return x.flatten(0, -4) if batch else x[None]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch.nn.functional's, without dropout. With `is_causal`, query i sees keys 0 to i."""
    if dropout_p:
        refuse_argument("dropout_p", "fatattn is for inference")
    _check_shapes(query, key, value, flag("enable_gqa", enable_gqa))
    is_causal, is_lower_right = flag("is_causal", is_causal), False
    if attn_mask is not None and hasattr(attn_mask, "variant"):  # torch.nn.attention's CausalBias
        is_lower_right = attn_mask.variant.name == "LOWER_RIGHT"
        attn_mask, is_causal = None, not is_lower_right

    inputs = autocast(query, key, value)
    batch = query.shape[:-3]
    if key.shape[:-3] != batch or value.shape[:-3] != batch:
        batch = torch.broadcast_shapes(*(x.shape[:-3] for x in inputs))
    q, k, v = (_four_axes(x, batch).transpose(1, 2) for x in inputs)
    if k.shape[2] != v.shape[2] or q.shape[2] < k.shape[2]:
        kv_heads = max(k.shape[2], v.shape[2])
        q, k, v = (x.expand(-1, -1, kv_heads, -1) if x.shape[2] == 1 else x for x in (q, k, v))
    mask = None if attn_mask is None else _four_axes(attn_mask, batch)

    # The result follows the query's layout, as that of PyTorch's own kernels does.
    sizes = q.shape[0], q.shape[2], q.shape[1], v.shape[3]
    out = q.new_empty(sizes).transpose(1, 2) if query.is_contiguous() else None
    if is_causal:
        out = _top_left_causal(q, k, v, mask, scale=scale, out=out)
    else:
        out = attention(q, k, v, mask=mask, causal=is_lower_right, scale=scale, out=out)
    rank = max(query.ndim, key.ndim, value.ndim)
    out = out.transpose(1, 2)
    return out if rank == 4 else out.reshape(*batch, *sizes[max(4 - rank, 1) :])
