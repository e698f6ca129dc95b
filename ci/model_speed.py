"""Tokens per second of a model's shape with random weights, beside transformers' own code.

The two take turns call by call, and each figure is a median. Eager calls mostly time Python, so
they are also timed as replays of a CUDA graph. It needs a GPU with 60 GB.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, Qwen3_5TextConfig

import fatattn.transformers

STEP_ROUNDS = 31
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
# Each has a count of rounds for each context. Qwen3.5's defaults are its 9B model.
MODELS = {
    "llama": (partial(LlamaConfig, **LLAMA_3_8B), {1024: 31, 32768: 3}),
    "qwen3.5": (Qwen3_5TextConfig, {1024: 5, 16384: 2}),
}

Work = Callable[[], Any]


def seconds(work: Work) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def forward(model: Any, name: str, tokens: torch.Tensor, past: Any) -> Any:
    """Leaves `past` as long as it was, so that SDPA never has to plan for a new length."""
    cache = DynamicCache(config=model.config) if past is None else copy(past)
    cache.layers = [copy(layer) for layer in cache.layers]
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


def random_model(config: Any) -> Any:
    fatattn.transformers.register()
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # There is no padding. Eager calls see that, but a capture would build a mask that slows SDPA.
    vars(sys.modules[type(model).__module__])["create_causal_mask"] = lambda *_, **__: None
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    config, contexts = MODELS[parser.parse_args().model]
    model = random_model(config())
    for context, prompt_rounds in contexts.items():
        prompt = torch.randint(model.config.vocab_size, (1, context), device="cuda")
        for phase, tokens, past, rounds in [
            ("prompt", prompt, None, prompt_rounds),
            ("decode", prompt[:, :1], forward(model, "sdpa", prompt, None), STEP_ROUNDS),
        ]:
            works: list[Work] = [partial(forward, model, name, tokens, past) for name in NAMES]
            label, count = f"{context} tokens, {phase}", tokens.shape[1]
            compare(f"{label}, eager", count, works, rounds)
            # A long prompt keeps the GPU busy as it is, and a hybrid's cannot be captured.
            if count == 1 or (count < max(contexts) and model.config.model_type == "llama"):
                compare(f"{label}, graph", count, list(map(captured, works)), rounds)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
