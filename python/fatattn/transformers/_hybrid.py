"""The linear-attention layers of hybrid models, for which transformers has no registry.

Their modules call plain functions. Each is wrapped, and the wrapper turns to fatattn only while a
model that chose it runs.
"""

import threading
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ..compat import causal_conv1d
from ..torch import gated_norm, kda

Function = Callable[..., Any]

# Each family, its model of text, and its gated norm.
_FAMILIES = [
    ("qwen3_next", "Qwen3NextModel", "Qwen3NextRMSNormGated"),
    ("qwen3_5", "Qwen3_5TextModel", "Qwen3_5RMSNormGated"),
    ("qwen3_5_moe", "Qwen3_5MoeTextModel", "Qwen3_5MoeRMSNormGated"),
    ("kimi_linear", "KimiLinearModel", "KimiLinearRMSNormGated"),
]
_running = threading.local()


def _delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """Their states are [N, H, K, V]. A cache keeps the strides of ours, so none is transposed."""
    if initial_state is not None:
        initial_state = initial_state.mT.float().contiguous()
    # After a cache's own convolution, the tokens of each channel may be what is adjacent.
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    out, state = kda(
        q, k, v, g, beta, initial_state=initial_state, normalize_qk=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
    )  # fmt: skip
    return out, state.mT if output_final_state else None


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
    **_: Any,
) -> Any:
    return causal_conv1d.causal_conv1d_fn(x, weight, bias, seq_idx, activation=activation)


def _norm(module: Any, hidden_states: Tensor, gate: Tensor) -> Any:
    activation = getattr(module, "activation", "silu")
    return gated_norm(
        hidden_states, gate, module.weight, activation=activation, eps=module.variance_epsilon
    )


_FUNCTIONS: dict[str, Function] = {
    "causal_conv1d_fn": _convolve,
    "causal_conv1d_update": causal_conv1d.causal_conv1d_update,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "torch_recurrent_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "recurrent_kimi_delta_attention": _delta_rule,
}


def _either(ours: Function, theirs: Function) -> Function:
    @wraps(theirs)
    def call(*values: Any, **named: Any) -> Any:
        return (ours if getattr(_running, "is_ours", False) else theirs)(*values, **named)

    return call


def _announcing(forward: Function, name: str) -> Function:
    @wraps(forward)
    def call(model: torch.nn.Module, *values: Any, **named: Any) -> Any:
        config: Any = model.config
        _running.is_ours = config._attn_implementation == name
        try:
            return forward(model, *values, **named)
        finally:
            _running.is_ours = False

    return call


@cache
def serve_linear_layers(name: str) -> None:
    for family, model_name, norm_name in _FAMILIES:
        if not find_spec(f"transformers.models.{family}"):  # an earlier release
            continue
        module = import_module(f"transformers.models.{family}.modeling_{family}")
        for function in _FUNCTIONS.keys() & vars(module).keys():
            setattr(module, function, _either(_FUNCTIONS[function], getattr(module, function)))
        model, norm = getattr(module, model_name), getattr(module, norm_name)
        model.forward = _announcing(model.forward, name)
        norm.forward = _either(_norm, norm.forward)
