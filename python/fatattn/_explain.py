"""What a call would run, and why."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from ._operations import (
    append_kv,
    append_latent,
    attention,
    dequantize,
    gated_norm,
    kda,
    merge,
    mla,
    quantize,
    select_keys,
    short_conv,
)
from ._options import TIERS, Options, Request, parse_arch

_FUNCTIONS: list[Callable[..., Any]] = [
    attention,
    mla,
    append_latent,
    select_keys,
    kda,
    short_conv,
    gated_norm,
    append_kv,
    quantize,
    dequantize,
    merge,
]
_OPERATIONS = {function.__name__: function for function in _FUNCTIONS}


@dataclass(frozen=True)
class Decision:
    """Print it for the whole story: the device, the tuning row and each refused kernel."""

    __module__ = "fatattn"

    kernel: str
    tier: str
    workspace_bytes: int
    fallback: str | None  # why tensor cores that this GPU has would not be used
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


def explain(operation: str | Callable[..., Any], *args: Any, **kwargs: Any) -> Decision:
    """The decision for `operation(*args, **kwargs)`, which is not run.

    With `arch="sm_86"` it is the decision on a typical card of that architecture, wherever the
    arrays are; that needs no GPU.
    """
    function = _OPERATIONS.get(operation) if isinstance(operation, str) else operation
    if function is None or function not in _FUNCTIONS:
        raise ValueError(f"operation is {operation!r}; it must be one of {', '.join(_OPERATIONS)}")
    arch = kwargs.pop("arch", None)
    options = kwargs.pop("options", None) or Options()
    if not isinstance(options, Options):
        raise TypeError(f"options must be fatattn.Options, not {type(options).__name__}")
    model = 0 if arch is None else parse_arch("arch", arch)
    query = SimpleNamespace(_request=Request(options._request.packed, True, model))
    kernel, tier, workspace_bytes, fallback, text = function(*args, **kwargs, options=query)
    return Decision(kernel, TIERS[tier], workspace_bytes, fallback, text.rstrip())
