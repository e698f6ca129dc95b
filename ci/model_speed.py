"""Tokens per second of a Llama-3-8B-shaped model with random weights, beside PyTorch's SDPA.

The two take turns call by call, and each figure is a median. Eager calls mostly time Python, so
they are also timed as replays of a CUDA graph. It needs a GPU with 60 GB.
"""

import statistics
import time
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig
from transformers.models.llama import modeling_llama

import fatattn.transformers

PROMPT_ROUNDS = {1024: 31, 32768: 3}  # by context
STEP_ROUNDS = 101
NAMES = "sdpa", "fatattn"
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 65536,
}

Work = Callable[[], Any]


def seconds(work: Work) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def forward(model: Any, name: str, tokens: torch.Tensor, past: Any) -> Any:
    """Leaves `past` as it was, so that SDPA never has to plan for a new length."""
    cache = copy(past)
    cache.layers = [copy(layer) for layer in past.layers]
    model.config._attn_implementation = name
    return model(tokens, past_key_values=cache, logits_to_keep=1).past_key_values


def captured(work: Work) -> Work:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return lambda: graph.replay()


def compare(label: str, count: int, works: list[Work], rounds: int) -> None:
    times = [[seconds(work) for work in works] for _ in range(rounds + 1)][1:]
    rates = (count / statistics.median(own) for own in zip(*times, strict=True))
    figures = ", ".join(f"{name} {rate:.1f}/s" for name, rate in zip(NAMES, rates, strict=True))
    print(f"{label}: {figures}", flush=True)


def main() -> None:
    fatattn.transformers.register()
    # There is no padding. Eager calls see that, but a capture would build a mask that slows SDPA.
    modeling_llama.create_causal_mask = lambda *_, **__: None
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_3_8B), dtype=torch.bfloat16)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    empty = DynamicCache(config=model.eval().config)
    for context, prompt_rounds in PROMPT_ROUNDS.items():
        prompt = torch.randint(model.config.vocab_size, (1, context), device="cuda")
        for phase, tokens, past, rounds in [
            ("prompt", prompt, empty, prompt_rounds),
            ("decode", prompt[:, :1], forward(model, "sdpa", prompt, empty), STEP_ROUNDS),
        ]:
            works: list[Work] = [partial(forward, model, name, tokens, past) for name in NAMES]
            label, count = f"{context} tokens, {phase}", tokens.shape[1]
            compare(f"{label}, eager", count, works, rounds)
            if count < max(PROMPT_ROUNDS):  # which keeps the GPU busy as it is
                compare(f"{label}, graph", count, list(map(captured, works)), rounds)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
