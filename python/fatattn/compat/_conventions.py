"""What the FlashAttention family of interfaces has in common."""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fatattn._operations import flag
from fatattn._options import Options
from fatattn.torch import attention

Window = tuple[int, int]


class Splits(IntEnum):
    """Where the peer's default is 1, this tells a caller who asked for 1 from one who did not."""

    DEFAULT = 1


def split_options(name: str, count: int) -> Options | None:
    if count is Splits.DEFAULT or count <= 0:
        return None
    if count > 1024:
        raise ValueError(f"{name} is {count}; it must be at most 1024")
    return Options(splits=int(count))


def whole(number: Any) -> Any:
    """Callers also pass tensors of one element."""
    return int(number) if isinstance(number, Tensor) else number


def scores(scale: float | None, causal: bool, window_size: Any, softcap: float) -> dict[str, Any]:
    left, right = (None if side < 0 else whole(side) for side in window_size)
    cap = softcap if softcap > 0 else None
    return {
        "scale": scale,
        "causal": flag("causal", causal),
        "window": (left, right),
        "softcap": cap,
    }


def is_readable(x: Tensor) -> bool:
    """Whether its values can be checked at no cost."""
    return not x.is_cuda and not torch.compiler.is_compiling()


def heads_first(lse: Tensor, blind: float = torch.inf) -> Tensor:
    """[..., H, tokens], with `blind` for a row that sees no key."""
    return lse.masked_fill(lse.isneginf(), blind).mT.contiguous()


def padded_attention(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> tuple[Tensor, Any]:
    """(out, lse or None). Head sizes are padded to a multiple of 8, for the tensor cores."""
    dim, value_dim = q.shape[-1], v.shape[-1]
    if arguments.get("scale") is None:
        arguments["scale"] = dim**-0.5
    # Padding would copy a whole cache, and hide a mismatch.
    is_cache = arguments.get("kv_lens") is not None and arguments.get("cu_seqlens_k") is None
    if q.is_cuda and not is_cache and k.shape[-1] == dim and (dim % 8 or value_dim % 8):
        q, k, v = (pad(x, (0, -x.shape[-1] % 8)) for x in (q, k, v))
    result = attention(q, k, v, **arguments)
    out, lse = result if arguments["return_lse"] else (result, None)
    return out if out.shape[-1] == value_dim else out[..., :value_dim].contiguous(), lse


def places(x: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its index there. Both broadcast to x.shape[:-2]."""
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return torch.arange(x.shape[0], device=x.device)[:, None], tokens
    sequences = torch.searchsorted(cu_seqlens[1:-1].contiguous(), tokens, right=True)
    return sequences, tokens - cu_seqlens[sequences]


def check_tables(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    if cos.ndim != 2 or cos.shape != sin.shape or not len(cos) or 2 * cos.shape[-1] > x.shape[-1]:
        raise ValueError(
            f"rotary_cos and rotary_sin have shapes {list(cos.shape)} and {list(sin.shape)}; "
            f"both must be [positions, at most {x.shape[-1] // 2}]"
        )


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """Rotary embedding of x [..., H, D], in fp32. The tables are [positions, rotated pairs].

    A position outside them is not turned. Indexing with it would be a device assertion on a GPU.
    """
    pairs = cos.shape[-1]
    check_tables(x, cos, sin)
    axis = -1 if flag("interleaved", interleaved) else -2
    halves = x[..., : 2 * pairs].float().unflatten(-1, (pairs, 2) if interleaved else (2, pairs))
    first, second = halves.unbind(axis)
    rows = positions.clamp(0, len(cos) - 1)
    is_inside = (rows == positions)[..., None, None]
    cos, sin = cos[rows].unsqueeze(-2).where(is_inside, 1), sin[rows].unsqueeze(-2) * is_inside
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis)
    turned = turned.flatten(-2).to(x.dtype)
    return turned if 2 * pairs == x.shape[-1] else torch.cat([turned, x[..., 2 * pairs :]], -1)
