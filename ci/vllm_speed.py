"""Tokens per second of vLLM on a mixed load, with a Llama-3-8B-shaped model. Needs a GPU.

Every request is there from the start. See docs/vllm.md.
"""

import argparse
import json
import math
import random
import tempfile
import time
from typing import Any

from model_speed import LLAMA_3_8B
from transformers import LlamaConfig
from vllm import LLM, SamplingParams

PROMPTS = [(40, 100, 2000), (8, 4000, 32000)]  # how many, and their range of lengths
NEW_TOKENS = 64, 512


def load() -> list[tuple[list[int], int]]:
    """Each request's prompt, and its count of new tokens."""
    rng = random.Random(0)
    lengths = [
        round(math.exp(rng.uniform(math.log(low), math.log(high))))
        for count, low, high in PROMPTS
        for _ in range(count)
    ]
    rng.shuffle(lengths)
    return [(rng.choices(range(1000), k=length), rng.randint(*NEW_TOKENS)) for length in lengths]


def start(backend: str, cache: str, settings: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        config = LlamaConfig(**LLAMA_3_8B, architectures=["LlamaForCausalLM"], dtype="bfloat16")
        config.save_pretrained(folder)
        usual = {"load_format": "dummy", "skip_tokenizer_init": True, "max_num_seqs": 64}
        usual |= {"enable_prefix_caching": False, "max_model_len": 33000}
        return LLM(folder, attention_backend=backend, kv_cache_dtype=cache, **usual | settings)


def seconds(engine: Any, requests: list[tuple[list[int], int]]) -> float:
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    counts = [SamplingParams(temperature=0, max_tokens=new, ignore_eos=True) for _, new in requests]
    began = time.perf_counter()
    engine.generate(prompts, counts, use_tqdm=False)
    return time.perf_counter() - began


def report(engine: Any, label: str) -> None:
    requests = load()
    old, new = sum(len(prompt) for prompt, _ in requests), sum(count for _, count in requests)
    took = seconds(engine, requests)
    print(f"{label}: {old} + {new} tokens in {took:.3f} s, {(old + new) / took:.0f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", help="such as FATATTN or FLASH_ATTN")
    parser.add_argument("cache", help="such as auto or fp8")
    parser.add_argument("--settings", type=json.loads, default={}, help="more of LLM's, as JSON")
    given = parser.parse_args()
    engine = start(given.backend, given.cache, given.settings)
    seconds(engine, load())  # some back ends compile as they go
    report(engine, f"{given.backend} {given.cache}")


if __name__ == "__main__":
    main()
