"""Between padded batches and packed sequences."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def index_first_axis(values: Tensor, indices: Tensor) -> Tensor:
    return values[indices]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The kept tokens, their flat indices, cu_seqlens, the longest length, and the used lengths.

    Tokens of `unused_mask` take room in the result, but do not count as used.
    """
    is_used = attention_mask.bool()
    is_kept = is_used if unused_mask is None else is_used | unused_mask.bool()
    indices, lengths = is_kept.flatten().nonzero().flatten(), is_kept.sum(-1)
    offsets = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    tokens = hidden_states.flatten(0, 1)[indices]
    return tokens, indices, offsets, int(lengths.max()), is_used.sum(-1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes unpad_input, with zeros as padding."""
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_put((indices,), hidden_states).unflatten(0, (batch, seqlen))
