"""An engine's log-probabilities on a GPU, against transformers' in fp32; see docs/vllm.md."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NEW_TOKENS, MOST_MEAN_ERROR = 24, 0.01
LENGTHS = 1, 9, 700, 150, 33, 1200, 90, 400  # every other prompt also starts with 100 shared tokens
Chosen = list[list[tuple[int, float]]]  # each request's tokens, with their log-probabilities


def from_vllm(model: str, prompts: list[list[int]], settings: dict[str, Any]) -> Chosen:
    from vllm import LLM, SamplingParams

    usual = {"attention_backend": "FATATTN", "max_num_batched_tokens": 512, "max_num_seqs": 4}
    engine = LLM(model, dtype="float16", max_model_len=2048, **usual | settings)
    results = engine.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0),
    )
    return [
        [(id, given[id].logprob) for id, given in zip(new.token_ids, new.logprobs, strict=True)]
        for (new,) in (result.outputs for result in results)
    ]


def from_sglang(model: str, prompts: list[list[int]], settings: dict[str, Any]) -> Chosen:
    from sglang.srt.entrypoints.engine import Engine

    usual = {"attention_backend": "fatattn", "page_size": 16, "chunked_prefill_size": 512}
    usual |= {"max_running_requests": 4, "context_length": 2048}
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    with Engine(model_path=model, dtype="float16", **usual | settings) as engine:
        results = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True)
    return [
        [(token, value) for value, token, _ in result["meta_info"]["output_token_logprobs"]]
        for result in results
    ]


def errors(model: str, prompts: list[list[int]], chosen: Chosen) -> torch.Tensor:
    reference = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, use_kernels=False
    ).cuda()
    found = []
    for prompt, pairs in zip(prompts, chosen, strict=True):
        tokens = torch.tensor([prompt + [token for token, _ in pairs]], device="cuda")
        rows = reference(tokens).logits[0, len(prompt) - 1 : -1].log_softmax(-1).detach().cpu()
        found += [row[token] - given for row, (token, given) in zip(rows, pairs, strict=True)]
    return torch.stack(found).abs()


def main() -> int:
    engines = {"vllm": from_vllm, "sglang": from_sglang}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=engines)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="of 10,000 tokens or more")
    parser.add_argument("--settings", type=json.loads, default={}, help="the engine's, as JSON")
    given = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(given.model)(given.text.read_text()).input_ids
    prompts = [
        tokens[:100] * (index % 2) + tokens[1000 * (index + 1) :][:length]
        for index, length in enumerate(LENGTHS)
    ]
    found = errors(
        given.model, prompts, engines[given.engine](given.model, prompts, given.settings)
    )
    print(
        f"error of {len(found)} log-probabilities: mean {found.mean():.4f}, most {found.max():.4f}"
    )
    return int(not found.mean() <= MOST_MEAN_ERROR)


if __name__ == "__main__":
    raise SystemExit(main())
