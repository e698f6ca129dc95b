"""Continuous batching, which knows attention functions only by a list of names."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._errors import UnsupportedError
from ..torch import append_kv
from ._masks import style_of

# These change keys or values after the cache's update, so attention may not write them to it.
_GATHERING_FAMILIES = "diffllama", "jetmoe"


@cache
def admit(name: str) -> None:
    """Has it treat `name` as it does FlashAttention: no masks, and a page table in decode."""
    try:
        from transformers.generation.continuous_batching import continuous_api, initialization

        is_flash = initialization.is_flash_attention_requested
        check_block_table = initialization.ensure_block_table_is_available
    except (ImportError, AttributeError):  # another release, which then refuses the name
        return

    def is_flash_or_ours(config: Any = None, **asked: Any) -> bool:
        chosen = (
            config._attn_implementation
            if config is not None
            else asked.get("requested_attention_implementation")
        )
        return chosen == name or bool(is_flash(config, **asked))

    def check_own_block_table(config: Any, batching: Any, is_requested: bool) -> None:
        if config._attn_implementation != name:
            check_block_table(config, batching, is_requested)
        elif style_of(type(config).__module__) != "fused":
            raise UnsupportedError(
                f"{config.model_type} models need masks, which fatattn's continuous batching lacks"
            )
        elif config.model_type in _GATHERING_FAMILIES or not all(
            initialization.ATTN_TYPE_TO_ALLOCATOR[kind].supports_block_table
            for kind in initialization.group_layers_by_attn_type(config)
        ):
            batching.max_blocks_per_request = 0

    continuous_api.is_flash_attention_requested = is_flash_or_ours
    initialization.is_flash_attention_requested = is_flash_or_ours
    initialization.ensure_block_table_is_available = check_own_block_table


def window_of(module: Any) -> int | None:
    """As the paged cache assumes it. Some models leave their window to the mask alone."""
    kinds = getattr(module.config, "layer_types", None)
    is_sliding = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if is_sliding else None


def append_step(k: Tensor, v: Tensor, batch: dict[str, Any]) -> dict[str, Tensor]:
    """Writes each request's one new token, and gives what attention needs to read the pages."""
    table, page_size = batch["block_table"], batch["k_cache"].shape[1]
    lengths = batch["cu_seq_lens_k"][: len(k) + 1].diff()
    last = (lengths - 1).clamp(min=0).long()
    pages = table[: len(k)].gather(1, last[:, None] // page_size)[:, 0].long()
    slots = torch.where(lengths > 0, pages * page_size + last % page_size, -1)  # or it is padding
    # The pools are shifted views of one array, and one call refuses outputs that overlap.
    for new, pool in (k, batch["k_cache"]), (v, batch["v_cache"]):
        append_kv(new, new, pool, pool, slots)
    return {"page_table": table[: len(k)], "kv_lens": lengths}
