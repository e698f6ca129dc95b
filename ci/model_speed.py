"""Tokens per second of a Llama-3-8B-shaped model with random weights, beside PyTorch's SDPA.

The two take turns, and each figure is the best of the rounds. It needs a GPU with 40 GB.
"""

import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

import fatattn.transformers

CONTEXTS = 1024, 32768
ROUNDS, STEPS = 4, 16
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 65536,
}


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def speeds(model: Any, context: int) -> tuple[float, float]:
    """Of the prompt, and of the steps after it."""
    tokens = torch.randint(model.config.vocab_size, (1, context), device="cuda")
    cache = DynamicCache(config=model.config)
    times = [now()]
    for calls in (1, STEPS):
        for _ in range(calls):
            tokens = model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
        times.append(now())
    return context / (times[1] - times[0]), STEPS / (times[2] - times[1])


def main() -> None:
    fatattn.transformers.register()
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_3_8B), dtype=torch.bfloat16)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for context in CONTEXTS:
        rounds: dict[str, list[tuple[float, float]]] = {"sdpa": [], "fatattn": []}
        for name in [*rounds] * ROUNDS:
            model.set_attn_implementation(name)
            with torch.inference_mode():
                rounds[name].append(speeds(model.eval(), context))
        for name, results in rounds.items():
            prompt, decode = map(max, zip(*results, strict=True))
            print(
                f"{context} tokens, {name}: prompt {prompt:.0f}/s, decode {decode:.1f}/s",
                flush=True,
            )


if __name__ == "__main__":
    main()
