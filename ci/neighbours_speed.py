"""What the small calls around attention and the delta rule add to a layer. Needs a GPU."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from layer_timer import Timer, ints, randn

import fatattn

LAYERS, DIM = 32, 128
ROW_BYTES = {"fp8_e4m3": DIM, "q8_0": DIM * 34 // 32, "q4_0": DIM * 18 // 32}


def floats(*shape: int) -> Any:
    return torch.randn(shape, device="cuda")


def delta_layer(requests: int = 4, heads: int = 32) -> Callable[[], object]:
    """A decode step of Kimi Linear, with its states in pools."""
    x, weight = randn(1, requests, 3 * heads * DIM), randn(3 * heads * DIM, 4)
    g, gate = randn(2, 1, requests, heads, DIM)
    beta, norm_weight = randn(1, requests, heads), randn(DIM)
    inputs, states = randn(requests, 3, 3 * heads * DIM).mT, floats(requests, heads, DIM, DIM)
    lists = {"cu_seqlens": ints(range(requests + 1)), "state_indices": ints(range(requests))}
    rule = {"a_log": floats(heads), "dt_bias": floats(heads, DIM), "lower_bound": -5.0}
    rule |= {"beta_logits": True, "normalize_qk": True, "max_seqlen": 1}
    mixed, out = torch.empty_like(x), torch.empty_like(g)
    q, k, v = mixed.view(1, requests, 3, heads, DIM).unbind(2)

    def step() -> object:
        fatattn.short_conv(x, weight, inputs, **lists, out=mixed)
        fatattn.kda(
            q, k, v, g, beta, **lists, **rule, initial_state=states, final_state=states, out=out
        )
        return fatattn.gated_norm(out, gate, norm_weight, activation="sigmoid")

    return step


def cache_write(format: str, tokens: int, rotates: bool) -> Callable[[], object]:
    """At 32/8 heads, and with norms if it rotates."""
    q, k, v = randn(tokens, 48, DIM).split([32, 8, 8], 1)
    caches = randn(2, 256, 16, 8, DIM)
    formats: dict[str, Any] = {}
    if format in ROW_BYTES:
        caches = caches.new_zeros((2, 256, 16, 8, ROW_BYTES[format]), dtype=torch.uint8)
        formats = {"k_format": format, "v_format": format}
    cos, sin = floats(4096, 2, DIM // 2).unbind(1)
    slots = torch.randperm(4096, device="cuda")[:tokens]
    rotary = {"q": q, "cos": cos, "sin": sin, "positions": slots.clone()}
    rotary |= {"q_norm": randn(DIM), "k_norm": randn(DIM)}
    return partial(
        fatattn.append_kv,
        k,
        v,
        caches[0],
        caches[1],
        slots,
        **formats,
        **(rotary if rotates else {}),
    )


def timer(call: Callable[[], object]) -> float:
    """The bare layers are timed anew, since their time drifts by more than these calls differ."""
    return Timer(LAYERS)(call)


def main() -> None:
    print(
        f"{torch.cuda.get_device_name()}: conv, delta rule and norm {timer(delta_layer()):.1f} us"
    )
    for rotates, format in product((True, False), ("bf16", *ROW_BYTES)):
        times = (f"{timer(cache_write(format, tokens, rotates)):.1f}" for tokens in (1, 16, 64))
        print(f"append_kv into {format}, {rotates=}, at 1, 16 and 64 tokens:", *times, "us")


if __name__ == "__main__":
    main()
