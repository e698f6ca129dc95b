"""fatattn's own signatures over the custom operators."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import fatattn
from fatattn._operations import window_sides

from . import _ops

Operation = TypeVar("Operation", bound=Callable[..., Any])


def is_watched(*values: Any) -> bool:
    """Whether a tracer or autograd must see the call. Going through them takes far longer."""
    if torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or torch.jit.is_tracing():
        return True
    first = values[0] if values else None
    if isinstance(first, list | tuple):
        return is_watched(*first, *values[1:])
    if isinstance(first, Tensor) and (type(first) is not Tensor or first.is_meta):
        return True
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values)


def _refuse_tangents(values: Iterable[Any]) -> None:
    """Under torch.func.jvp, an operator would give a derivative of zero."""
    for value in values:
        if isinstance(value, list | tuple):
            _refuse_tangents(value)
        elif isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise fatattn.UnsupportedError("an input has a tangent, but fatattn is forward only")


def _for_schema(arguments: dict[str, Any]) -> dict[str, Any]:
    for name in ("workspace", "stream"):
        if arguments.pop(name, None) is not None:
            raise TypeError(f"{name} cannot be given while PyTorch traces or records gradients")
    for name in _ops.SCALES:
        if isinstance(arguments.get(name), Tensor):
            arguments[f"{name}s"] = arguments.pop(name)
    if (options := arguments.pop("options", None)) is not None:
        arguments["options"] = list(options._codes)
    return arguments


def _like(operation: Operation) -> Callable[[Callable[..., Any]], Operation]:
    """`operation` itself, or where the call is watched, the decorated function."""

    def decorate(watched: Callable[..., Any]) -> Operation:
        @wraps(operation, assigned=("__name__", "__qualname__", "__doc__"))
        def call(*values: Any, **arguments: Any) -> Any:
            if not is_watched(*values, *arguments.values()):
                return operation(*values, **arguments)
            _refuse_tangents([*values, *arguments.values()])
            out = arguments.pop("out", None)
            result = watched(*values, **_for_schema(arguments))
            if out is None:
                return result
            return (
                (out.copy_(result[0]), *result[1:])
                if isinstance(result, tuple)
                else out.copy_(result)
            )

        return cast(Operation, call)

    return decorate


@_like(fatattn.attention)
def attention(q: Tensor, k: Tensor, v: Tensor, *, window: Any = None, **arguments: Any) -> Any:
    left, right = (None, None) if window is None else window_sides(window)
    out, lse = _ops.attention(q, k, v, window_left=left, window_right=right, **arguments)
    return (out, lse) if arguments.get("return_lse") else out


@_like(fatattn.mla)
def mla(q: Tensor, cache: Tensor, **arguments: Any) -> Any:
    out, lse = _ops.mla(q, cache, **arguments)
    return (out, lse) if arguments.get("return_lse") else out


@_like(fatattn.kda)
def kda(*inputs: Tensor, final_state: Tensor | None = None, **arguments: Any) -> Any:
    if final_state is None:
        if arguments.pop("accepted", None) is not None:
            raise ValueError("accepted needs state_indices of [N, T], and final_state")
        return _ops.kda(*inputs, **arguments)
    if arguments.get("initial_state") is final_state:
        arguments |= {"initial_state": None, "in_place": True}
    return _ops.kda_into(*inputs, final_state=final_state, **arguments), final_state


@_like(fatattn.short_conv)
def short_conv(x: Tensor, weight: Tensor, state: Tensor | None, **arguments: Any) -> Any:
    if state is None:
        return _ops.short_conv(x, weight, **arguments)
    return _ops.short_conv_into(x, weight, state, **arguments)


@_like(fatattn.append_kv)
def append_kv(*inputs: Tensor, q: Tensor | None = None, **arguments: Any) -> Any:
    if q is None:
        return _ops.append_kv(*inputs, **arguments)
    return _ops.append_kv_with_q(*inputs, q=q, **arguments)


@_like(fatattn.merge)
def merge(outs: Any, lses: Any, **arguments: Any) -> Any:
    stacks = [parts if isinstance(parts, Tensor) else torch.stack(parts) for parts in (outs, lses)]
    return _ops.merge(*stacks, **arguments)


mla_with_statistics = _like(_ops.mla_with_statistics)(_ops._mla_with_statistics)
append_latent = _like(fatattn.append_latent)(_ops.append_latent)
select_keys = _like(fatattn.select_keys)(_ops.select_keys)
gated_norm = _like(fatattn.gated_norm)(_ops.gated_norm)
quantize = _like(fatattn.quantize)(_ops.quantize)
dequantize = _like(fatattn.dequantize)(_ops.dequantize)
