"""Other attention libraries, timed the same way if they are installed. They all need PyTorch.

Each reads an unpaged 16-bit cache, which favours it; for a quantized workload that is the cache
one would otherwise have.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import fatattn

from .layer import INPUT_SETS, Layers, Work
from .workload import Attention

Peer = Callable[[Any, Any, Any], Any]  # causal attention over [B, S, H, D]

_MOST_ERROR = 0.05


def _sdpa(backend: str, q: Any, k: Any, v: Any) -> Any:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.attention.bias import causal_lower_right

    queries, keys = q.shape[1], k.shape[1]
    mask = causal_lower_right(queries, keys) if 1 < queries != keys else None
    with sdpa_kernel(getattr(SDPBackend, backend)):
        return torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)),
            mask,
            is_causal=1 < queries == keys,
            enable_gqa=True,
        ).transpose(1, 2)


def _flash_attention_2(q: Any, k: Any, v: Any) -> Any:
    return import_module("flash_attn").flash_attn_with_kvcache(q, k, v, causal=True)


def _flash_attention_3(module: str, q: Any, k: Any, v: Any) -> Any:
    return import_module(module).flash_attn_func(q, k, v, causal=True, num_splits=0)


def _flashinfer(q: Any, k: Any, v: Any) -> Any:
    if len(q) > 1:
        raise NotImplementedError("only a batch of one is timed")
    return import_module("flashinfer").single_prefill_with_kv_cache(q[0], k[0], v[0], causal=True)[
        None
    ]


_PEERS: list[tuple[str, str, Peer]] = [
    ("cudnn", "torch", partial(_sdpa, "CUDNN_ATTENTION")),
    ("torch-flash", "torch", partial(_sdpa, "FLASH_ATTENTION")),
    ("fa2", "flash_attn", _flash_attention_2),
    ("fa3", "flash_attn_interface", partial(_flash_attention_3, "flash_attn_interface")),
    ("fa3", "fa3_fwd_interface", partial(_flash_attention_3, "fa3_fwd_interface")),
    ("flashinfer", "flashinfer", _flashinfer),
]


def installed_peers() -> dict[str, Peer]:
    if not find_spec("torch") or not import_module("torch").cuda.is_available():
        return {}
    return {name: peer for name, module, peer in _PEERS if find_spec(module)}


def time_peer(peer: Peer, workload: Attention, device: int, layers: Layers) -> float:
    """Raises if the peer has no kernel for the workload, or disagrees with fatattn."""
    import torch

    name = "fp16" if workload.dtype == "fp16" else "bf16"
    dense = replace(workload, dtype=name, k_format=name, v_format=name, page_size=0, capacity=0)
    dtype = torch.float16 if name == "fp16" else torch.bfloat16
    shapes = dense.query_shape, dense.cache_array("k")[0], dense.cache_array("v")[0]
    with torch.cuda.device(device), torch.no_grad():
        sets = [
            [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]
            for _ in range(INPUT_SETS)
        ]
        ours = fatattn.attention(
            *sets[0], causal=True, options=fatattn.Options(tier="simt")
        ).float()
        if not (peer(*sets[0]).float() - ours).norm() <= _MOST_ERROR * ours.norm():
            raise RuntimeError("its result differs from fatattn's")
        stream = torch.cuda.Stream()

        def capture(work: Work) -> Callable[[], float]:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                work()
            return partial(_microseconds, graph)

        calls = [partial(peer, *inputs) for inputs in sets]
        return layers.added_microseconds(calls, stream.cuda_stream, capture)


def _microseconds(graph: Any) -> float:
    import torch

    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    stop.record()
    stop.synchronize()
    return 1000 * float(start.elapsed_time(stop))
