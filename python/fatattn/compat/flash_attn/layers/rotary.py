"""Rotary position embedding."""

from torch import Tensor

from ..._conventions import places, rotated


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is [B, S, H, D], or [T, H, D] with `cu_seqlens`. `max_seqlen` is not needed."""
    sequences, indices = places(x, cu_seqlens)
    starts = seqlen_offsets[sequences] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
    result = rotated(x, cos, sin, starts + indices, interleaved)
    return x.copy_(result) if inplace else result


apply_rotary_emb_func = apply_rotary_emb
