"""Continuous batching, which knows attention functions only by a list of names."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import continuous_api, initialization

from ..torch import append_kv


@cache
def admit(name: str) -> None:
    """Has it treat `name` as it does FlashAttention: no masks, and a page table in decode."""
    if not hasattr(initialization, "ensure_block_table_is_available"):
        return  # an older release, which refuses the name
    is_flash = initialization.is_flash_attention_requested
    check_block_table = initialization.ensure_block_table_is_available

    def is_flash_or_ours(config: Any = None, **asked: Any) -> bool:
        chosen = asked.get("requested_attention_implementation") or config._attn_implementation
        return chosen == name or bool(is_flash(config, **asked))

    def check_own_block_table(config: Any, batching: Any, is_requested: bool) -> None:
        if config._attn_implementation != name:
            check_block_table(config, batching, is_requested)
        elif not all(
            initialization.ATTN_TYPE_TO_ALLOCATOR[kind].supports_block_table
            for kind in initialization.group_layers_by_attn_type(config)
        ):
            batching.max_blocks_per_request = 0

    continuous_api.is_flash_attention_requested = is_flash_or_ours
    initialization.is_flash_attention_requested = is_flash_or_ours
    initialization.ensure_block_table_is_available = check_own_block_table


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
