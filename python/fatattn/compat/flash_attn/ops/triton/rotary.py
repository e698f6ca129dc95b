"""Rotary position embedding, under the name of FlashAttention's kernel."""

from torch import Tensor

from fatattn._operations import flag

from ...._conventions import is_readable, places, rotated


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """x is [B, S, H, D], or [T, H, D] with `cu_seqlens`. `max_seqlen` is not needed."""
    sequences, indices = places(x, cu_seqlens)
    starts = seqlen_offsets[sequences] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
    positions = starts + indices
    last = -1
    if cu_seqlens is not None:  # tokens of no sequence stay as they are
        positions = positions.where((indices >= 0) & (indices < cu_seqlens.diff()[sequences]), -1)
    if cu_seqlens is None and isinstance(starts, int):
        last = starts + x.shape[-3] - 1
    elif is_readable(x) and positions.numel():
        last = int(positions.max())
    if last >= len(cos):
        raise ValueError(f"cos and sin have {len(cos)} positions, but a token stands at {last}")
    result = rotated(x, cos, -sin if flag("conjugate", conjugate) else sin, positions, interleaved)
    return x.copy_(result) if flag("inplace", inplace) else result
