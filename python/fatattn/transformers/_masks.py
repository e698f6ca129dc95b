"""The masks that a model builds for fatattn."""

import sys
from typing import Any, Literal

import torch
from torch import Tensor
from transformers.masking_utils import (
    causal_mask_function,
    eager_mask,
    prepare_padding_mask,
    sdpa_mask,
)

from .._errors import UnsupportedError
from ._cache import InPlace

_FUSED = "_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn"

# How a family computes attention: by itself; through the interface, but written for eager's masks
# alone; or for fused kernels too, which take a boolean mask, or none and the module's `is_causal`.
Style = Literal["own", "eager", "fused"]
# These read the outputs of rows that see no key, which only eager's masks define. Doge, in some
# releases, is causal only if it gets a mask.
_styles: dict[str, Style] = {
    f"transformers.models.{family}.configuration_{family}": "eager"
    for family in ("blt", "doge", "recurrent_gemma")
}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def style_of(module_name: str) -> Style:
    if module_name not in _styles:
        names = vars(sys.modules.get(module_name.replace(".configuration_", ".modeling_"), object))
        models = [x for x in names.values() if isinstance(x, type) and hasattr(x, _FUSED[0])]
        if ".modeling_" in names.get("__name__", "") and "ALL_ATTENTION_FUNCTIONS" not in names:
            _styles[module_name] = "own"
        elif models and not any(getattr(x, flag) for x in models for flag in _FUSED):
            _styles[module_name] = "eager"
        else:
            _styles[module_name] = "fused"
    return _styles[module_name]


def _is_plain(config: Any, kv_length: int, settings: dict[str, Any]) -> bool:
    """Whether the mask holds nothing but causality, the layer's window and padding."""
    function = settings.get("mask_function", causal_mask_function)
    window = settings["kv_offset"].window
    if window is None:
        return function is causal_mask_function
    # Any other overlay either turns vmap on, or wraps the window's function in an `or_mask`.
    # Only the makers of bidirectional masks name their skip.
    return (
        min(settings.get("local_size") or 0, kv_length) == window
        and getattr(config, "attention_chunk_size", None) is None
        and not settings.get("use_vmap")
        and function.__name__ == "and_mask"
        and "allow_is_bidirectional_skip" not in settings
    )


def make_mask(
    *, q_length: int, kv_length: int, config: Any = None, **settings: Any
) -> Tensor | None:
    style = style_of(type(config).__module__)
    if style == "own":
        raise UnsupportedError(
            f"{config.model_type} models compute attention themselves, and cannot use fatattn"
        )
    if isinstance(settings.get("kv_offset"), InPlace):
        if style == "fused" and _is_plain(config, kv_length, settings):
            padding = prepare_padding_mask(settings.get("attention_mask"), kv_length, 0)
            return None if padding is None else padding[:, None, None, :kv_length]
        settings |= {
            "kv_offset": 0,
            "allow_is_causal_skip": False,
            "allow_is_bidirectional_skip": False,
        }
    # No mask must mean that the last query stands at the last key, even after a model has dropped
    # earlier queries. sdpa also leaves out the mask of a prompt in a longer, static cache.
    if q_length != 1 and q_length != kv_length:
        settings["allow_is_causal_skip"] = False
    make = eager_mask if style == "eager" else sdpa_mask
    return make(q_length=q_length, kv_length=kv_length, config=config, **settings)
