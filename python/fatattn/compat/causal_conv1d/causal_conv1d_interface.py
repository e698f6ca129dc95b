"""Here x is [B, C, T]. Results are views whose channels are adjacent."""

from typing import Any

import torch
from torch import Tensor

from fatattn._errors import refuse_argument
from fatattn._operations import flag
from fatattn.torch import short_conv


def _packed(x: Tensor, weight: Tensor, seq_idx: Tensor, **settings: Any) -> Tensor:
    is_first = torch.ones_like(seq_idx, dtype=torch.bool)
    is_first[:, 1:] = seq_idx.diff() != 0
    offsets = torch.cat([is_first.flatten(), is_first.new_ones(1)]).nonzero()[:, 0]
    out = short_conv(x.mT.flatten(0, 1)[None], weight, None, cu_seqlens=offsets, **settings)
    padded: Tensor = out.view(x.mT.shape).masked_fill(seq_idx[..., None] < 0, 0)
    return padded.mT


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """Gives the output, and with `return_final_states` also the last W - 1 inputs."""
    settings: dict[str, Any] = {"bias": bias, "activation": activation}
    wants_state = flag("return_final_states", return_final_states)
    has_state = wants_state or initial_states is not None
    if seq_idx is not None:
        if has_state:
            raise ValueError("seq_idx cannot be combined with initial or final states")
        return _packed(x, weight, seq_idx, **settings)
    state = final_states_out if wants_state else None
    if has_state and state is None:
        state = x.new_empty(len(x), weight.shape[-1] - 1, len(weight)).mT
    if state is not None:
        state = state.zero_() if initial_states is None else state.copy_(initial_states.detach())
    out = short_conv(x.mT, weight, state, **settings).mT
    return (out, state) if wants_state else out


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """x may also be [B, C]. Only the last W - 1 columns of the state are read and updated."""
    if cache_seqlens is not None:
        refuse_argument("cache_seqlens", "the state is not a circular buffer")
    out: Tensor = short_conv(
        x[:, None] if x.ndim == 2 else x.mT, weight, conv_state[..., 1 - weight.shape[-1] :],
        bias=bias, state_indices=conv_state_indices, activation=activation,
    )  # fmt: skip
    return out[:, 0] if x.ndim == 2 else out.mT
