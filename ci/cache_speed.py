"""A decode step of a Llama-3-8B-shaped model in transformers, over each kind of cache.

Steps are replays of a CUDA graph, and the caches hold random values. It needs a GPU with 130 GB.
"""

import statistics
from functools import partial
from typing import Any

import torch
from model_speed import LLAMA_3_8B, Work, captured, forward, random_model, seconds
from transformers import DynamicCache, LlamaConfig

import fatattn.transformers

BATCHES = (1, 1024), (8, 1024), (1, 32768), (8, 32768)  # requests, and their length
FORMATS = "bf16", "fp8_e4m3", "q8_0", "q4_0"
ROUNDS = 9


def filled(cache: Any, config: Any, requests: int, length: int) -> Any:
    shape = requests, length, config.num_key_value_heads, config.head_dim
    rows = torch.randn(shape, dtype=torch.bfloat16).transpose(1, 2)
    for layer in range(config.num_hidden_layers):
        cache.update(rows, rows, layer)
    return cache


def replay_of(model: Any, name: str, cache: Any) -> Work:
    tokens = torch.zeros(len(cache.layers[0].keys), 1, dtype=torch.long)
    step = partial(forward, model, name, tokens, cache)
    step()
    replay = captured(step)
    return lambda: (replay(), step)  # which keeps its arrays alive


def report(model: Any, format: str, cache: Any, sdpa: Work) -> None:
    """The two take turns."""
    works = sdpa, replay_of(model, "fatattn", cache)
    laps = [[seconds(work) * 1e3 for work in works] for _ in range(ROUNDS)]
    theirs, ours = map(statistics.median, zip(*laps, strict=True))
    size = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    print(f"  {format:8} {size / 1e9:6.2f} GB {ours:6.2f} ms, SDPA {theirs:6.2f} ms", flush=True)


def main() -> None:
    config = LlamaConfig(**LLAMA_3_8B)
    model = random_model(config)
    for requests, length in BATCHES:
        print(f"{requests} x {length}")
        fill = partial(filled, config=config, requests=requests, length=length)
        sdpa = replay_of(model, "sdpa", fill(DynamicCache(config=config)))
        for format in FORMATS:
            room = length + 2 * ROUNDS
            report(model, format, fill(fatattn.transformers.Cache(config, room, format)), sdpa)
        del sdpa


if __name__ == "__main__":
    with torch.inference_mode(), torch.device("cuda"):
        main()
