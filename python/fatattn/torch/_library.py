"""Registers a function as torch.ops.fatattn.<its name>."""

import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from fatattn._errors import UnsupportedError
from fatattn._options import request_of

Function = Callable[..., Any]


def _refuse(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    raise UnsupportedError(
        "fatattn is forward only, so no gradient can pass through it; "
        "use another attention implementation for training"
    )


# An operator, so that tracing a backward pass succeeds and only running it fails.
_no_gradient = torch.library.custom_op("fatattn::_no_gradient", _refuse, mutates_args=())
_no_gradient.register_fake(lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype))


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.likes = [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else None for x in inputs]


def _backward(ctx: Any, gradient: torch.Tensor, *_: torch.Tensor) -> tuple[Any, ...]:
    pairs = zip(ctx.likes, ctx.needs_input_grad, strict=False)  # defaults have no flag
    return tuple(_no_gradient(gradient, *like) if is_needed else None for like, is_needed in pairs)


def operator(schema: str, fake: Function) -> Callable[[Function], Any]:
    """The function and `fake` get all arguments by name, except those left at their defaults."""
    parameters = schema[1 : schema.index(") ->")].split(", ")
    names = [parameter.split()[1].partition("=")[0] for parameter in parameters]
    written = re.findall(r"!\) (\w+)", schema)

    def by_name(function: Function) -> Function:
        def call(*values: Any, **named: Any) -> Any:
            named.update(zip(names, values, strict=False))
            if codes := named.pop("options", None):
                named["options"] = SimpleNamespace(_request=request_of(codes))
            with torch.no_grad():
                return function(**named)

        return call

    def register(function: Function) -> Any:
        name = f"fatattn::{function.__name__}"
        op = torch.library.custom_op(name, by_name(function), mutates_args=written, schema=schema)
        op.register_fake(by_name(fake))
        if not written:
            op.register_autograd(_backward, setup_context=_remember_inputs)
        return getattr(torch.ops.fatattn, function.__name__).default

    return register
