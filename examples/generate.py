"""Generates text through a paged, quantized cache: python examples/generate.py "Once upon a time"

transformers supplies the model's other layers. The cache and the attention are all here.
"""

import argparse
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, TextStreamer

import fatattn

PAGE_SIZE = 16


class PagedCache:
    """One request's keys and values, in a pool for each layer."""

    def __init__(self, capacity: int, format: str, device: str) -> None:
        self.format = format
        self.pools: dict[Any, list[torch.Tensor]] = {}
        # An engine would hand out whichever pages are free.
        self.pages = torch.randperm(capacity // PAGE_SIZE + 1, device=device)
        self.length = torch.zeros(1, dtype=torch.long, device=device)

    def grow(self, count: int) -> torch.Tensor:
        """Makes room for the next tokens, and gives their positions."""
        positions = self.length + torch.arange(count, device=self.length.device)
        self.slots = self.pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        self.length += count
        return positions

    def new_pool(self, rows: torch.Tensor) -> torch.Tensor:
        stored = fatattn.quantize(rows[0, 0], self.format)
        return stored.new_empty(len(self.pages), PAGE_SIZE, *stored.shape)

    def attend(self, layer: Any, *inputs: torch.Tensor, scaling: float, **others: Any) -> Any:
        q, k, v = (x.transpose(1, 2) for x in inputs[:3])  # to [batch, tokens, heads, channels]
        if layer not in self.pools:
            self.pools[layer] = [self.new_pool(k), self.new_pool(v)]
        k_pool, v_pool = self.pools[layer]
        formats: dict[str, Any] = {"k_format": self.format, "v_format": self.format}
        fatattn.append_kv(k[0], v[0], k_pool, v_pool, self.slots, **formats)
        window = others.get("sliding_window")
        out = fatattn.attention(
            q, k_pool, v_pool, page_table=self.pages[None], kv_lens=self.length, causal=True,
            scale=scaling, window=window and (window - 1, 0), softcap=others.get("softcap"),
            sinks=others.get("s_aux"), **formats,
        )  # fmt: skip
        return out, None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="q8_0", help="of the cache, such as q4_0 or bf16")
    parser.add_argument("--tokens", type=int, default=60)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.prompt, return_tensors="pt").input_ids.to(options.device)
    if not tokens.numel():
        parser.error("the prompt is empty")
    cache = PagedCache(tokens.numel() + options.tokens, options.format, options.device)
    AttentionInterface.register("paged_fatattn", cache.attend)
    model = AutoModelForCausalLM.from_pretrained(
        options.model,
        attn_implementation="paged_fatattn",
        dtype=torch.float32 if options.device == "cpu" else "auto",
    ).to(options.device)

    printer = TextStreamer(tokenizer, skip_special_tokens=True)
    printer.put(tokens)
    for _ in range(options.tokens):
        positions = cache.grow(tokens.numel())
        with torch.inference_mode():
            logits = model(tokens, position_ids=positions[None], use_cache=False).logits
        tokens = logits[:, -1:].argmax(-1)
        if tokens.item() == tokenizer.eos_token_id:
            break
        printer.put(tokens)
    printer.end()


if __name__ == "__main__":
    main()
