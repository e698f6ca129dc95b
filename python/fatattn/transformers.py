"""After `register()`, Hugging Face's models take `attn_implementation="fatattn"`."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from ._errors import UnsupportedError, refuse_argument
from .torch import attention
from .torch._sdpa import autocast, top_left_causal

__all__ = ["register"]

_REFUSED = {
    "cache": "continuous batching has its own attention functions",
    "indices": "fatattn has no sparse attention",
    "block_indices": "fatattn has no sparse attention",
    "head_mask": "fatattn never forms the attention weights",
}


def register() -> None:
    AttentionInterface.register("fatattn", _attend)
    # Without a mask function, a model passes no mask at all, and padding is lost.
    AttentionMaskInterface.register("fatattn", _mask)


def _mask(*arguments: Any, config: Any = None, **settings: Any) -> Tensor | None:
    if not torch.compiler.is_compiling():
        models = sys.modules.get(type(config).__module__.replace("configuration_", "modeling_"))
        # Such a model would add this boolean mask to its own scores, or run with none.
        if ".modeling_" in getattr(models, "__name__", "") and not hasattr(
            models, "ALL_ATTENTION_FUNCTIONS"
        ):
            raise UnsupportedError(
                f"{config.model_type} models compute attention themselves, and cannot use fatattn"
            )
    return sdpa_mask(*arguments, config=config, **settings)


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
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

    query, key, value = autocast(query, key, value)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] != k.shape[0]:  # learned queries, which the whole batch shares
        q = q.expand(k.shape[0], -1, -1, -1)
    sinks = others.get("sinks") if s_aux is None else s_aux
    scores: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": sinks}
    mask = attention_mask
    if mask is not None and mask.shape[-1] > k.shape[1]:
        mask = mask[..., : k.shape[1]]
    if position_bias is not None:
        mask = _with_bias(mask, position_bias)
    # As in eager attention, a mask says everything: causality and windows too.
    if attention_mask is not None:
        return attention(q, k, v, mask=mask, **scores), None

    if sliding_window is not None:
        sides = (sliding_window - 1,) * 2 if isinstance(sliding_window, int) else sliding_window
        scores["window"] = tuple(None if side < 0 else side for side in sides)
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if others.get("cu_seq_lens_q") is not None:
        packed = {"cu_seqlens_q": others["cu_seq_lens_q"], "cu_seqlens_k": others["cu_seq_lens_k"]}
        scores |= {"mask": mask, "causal": causal, **packed}
        out = attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), **scores)
        return out.unflatten(0, q.shape[:2]), None
    # Keys past the queries are then the unwritten slots of a static cache.
    if causal and q.shape[1] > 1:
        return top_left_causal(q, k, v, mask, **scores), None
    return attention(q, k, v, mask=mask, **scores), None
