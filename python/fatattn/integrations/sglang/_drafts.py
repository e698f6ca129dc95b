"""The draft tokens that a step of speculative decoding verifies: a chain, or a tree."""

from typing import Any

import torch
from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.eagle_utils import default_tree_mask_mode
from torch import Tensor


def drafts_trees(runner: Any) -> bool:
    """NGRAM hangs its padding from the root, so even at a breadth of 1 it makes no chain."""
    algorithm = runner.spec_algorithm
    return not algorithm.is_none() and (
        algorithm.is_ngram() or get_spec().speculative_eagle_topk > 1
    )


class Trees:
    """Which draft tokens each one sees. They stay at one address, for a graph to read."""

    def __init__(self, runner: Any) -> None:
        size, requests = get_spec().speculative_num_draft_tokens, runner.req_to_token_pool.size
        self._masks = torch.ones(requests, 1, size, size, dtype=torch.bool, device=runner.device)

    def reserve(self, requests: int) -> None:
        """A graph's batch is padded, perhaps past the pool of requests."""
        if requests > len(self._masks):
            self._masks = self._masks.new_ones(requests, *self._masks.shape[1:])

    def masks(self, requests: int) -> Tensor:
        return self._masks[:requests]

    def read(self, flat_mask: Tensor, lengths: Tensor) -> None:
        """SGLang gives each request's rows in turn. On a GPU they also span its earlier keys."""
        size = self._masks.shape[-1]
        earlier = lengths * (default_tree_mask_mode() == TreeMaskMode.FULL_MASK)
        widths = (earlier + size).repeat_interleave(size)
        places = widths.cumsum(0)[:, None] + torch.arange(-size, 0, device=widths.device)
        # The requests that pad a graph have no rows.
        found = flat_mask[places.clamp_max(len(flat_mask) - 1)]
        self.masks(len(lengths)).view(-1, size).copy_(found)
