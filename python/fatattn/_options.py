"""Options: how a call is dispatched, as opposed to what it computes.

This only turns names into fatattn.h's codes. The C library checks their ranges, in each call.
"""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import NamedTuple

TIERS = ("auto", "cpu", "simt", "mma", "wgmma", "tcgen05")

_AUTO = -1
_LAYOUT = struct.Struct("=Q8i")  # fatattn_options


class Request(NamedTuple):
    """What the native module reads from an `options` argument."""

    packed: bytes
    explains: bool = False
    model_sm: int = 0


def request_of(codes: Sequence[int]) -> Request:
    return Request(_LAYOUT.pack(_LAYOUT.size, *codes, 0))


def parse_arch(argument: str, value: object) -> int:
    match = re.fullmatch(r"(?:sm_?)?([1-9]\d?)\.?(\d)[af]?", str(value).strip().lower())
    if not match:
        raise ValueError(f"{argument} is {value!r}; it must be an architecture such as 'sm_86'")
    return int(match[1] + match[2])


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def _tier(value: object) -> int:
    name = str(value).strip().lower()
    if name not in TIERS:
        raise ValueError(f"tier is {value!r}; it must be one of {', '.join(TIERS)}")
    return TIERS.index(name)


def _splits(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"splits must be an integer or 'auto', not {value!r}")
    if not 0 < int(value) < 2**31:  # the field cannot say these; the library judges the rest
        raise ValueError(f"splits is {value}; it must be from 1 to 1024, or 'auto'")
    return int(value)


def _switch(name: str, value: object) -> int:
    if value not in (None, False, True):
        raise TypeError(f"{name} must be True, False or None, not {value!r}")
    return 0 if value is None else 2 if value else 1


@dataclass(frozen=True, kw_only=True)
class Options:
    """A field left as None comes from its environment variable, such as FATATTN_TIER.

    tier: use only "cpu", "simt", "mma", "wgmma" or "tcgen05".
    as_arch: select kernels as for a lesser card, such as "sm_86".
    strict: raise instead of falling back to a slower tier.
    splits: cut every sequence's keys into this many parts.
    batch_invariant: a request gives the same bits in any batch.
    allow_unverified: allow kernels that have never run on any GPU.
    validate: check lengths and indices that are held on a GPU, which synchronises.

    `tier`, `as_arch` and `splits` also take "auto", which overrides the environment.
    """

    __module__ = "fatattn"

    tier: str | None = None
    as_arch: str | int | None = None
    strict: bool | None = None
    splits: int | str | None = None
    batch_invariant: bool | None = None
    allow_unverified: bool | None = None
    validate: bool | None = None

    def __post_init__(self) -> None:
        choices = [
            0 if value is None else _AUTO if _is_auto(value) else parse(value)
            for value, parse in (
                (self.tier, _tier),
                (self.as_arch, lambda value: parse_arch("as_arch", value)),
                (self.splits, _splits),
            )
        ]
        switches = [
            _switch(name, getattr(self, name))
            for name in ("strict", "batch_invariant", "allow_unverified", "validate")
        ]
        object.__setattr__(self, "_codes", (*choices, *switches))

    @cached_property
    def _request(self) -> Request:
        """Packed on first use, so that torch.compile can trace the constructor."""
        return request_of(vars(self)["_codes"])
