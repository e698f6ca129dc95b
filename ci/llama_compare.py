"""Compares llama.cpp's own attention with fatattn's, in one build; see docs/llama-cpp.md."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any

CACHES = "f16", "q8_0", "q4_0"
MODES = "0", "1"  # of FATATTN_GGML: stock, and then ours
# The control is stock with its RoPE scale off by a millionth: what mere rounding does to the model.
SIDES = {"stock": ("0", []), "ours": ("1", []), "control": ("0", ["--rope-freq-scale", "1.000001"])}
LEAST_SPEED, MOST_PERPLEXITY_CHANGE = 0.98, 0.005
NEAR_TIE = 0.2  # between two tokens' log-probabilities
REQUESTS, TEXTS, LAPS = 4, 12, 9
PROMPT_CHARACTERS, NEW_TOKENS = 6000, 128


def command(given: argparse.Namespace, tool: str, cache: str, *words: object) -> list[str]:
    settings = "-m", given.model, "-fa", "on", "-ctk", cache, "-ctv", cache
    return [str(word) for word in (given.programs / tool, *settings, *words)]


def output(words: list[str], mode: str) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"FATATTN_GGML": mode}
    return subprocess.run(words, env=environment, capture_output=True, text=True, check=True)


def speed(given: argparse.Namespace, cache: str) -> bool:
    words = command(given, "llama-bench", cache, "-d", given.depths, "-n", 48, "-o", "json")
    ratios: list[float] = []
    for rows in zip(*(json.loads(output(words, mode).stdout) for mode in MODES), strict=True):
        stock, ours = (sorted(row["samples_ts"])[len(row["samples_ts"]) // 2] for row in rows)
        ratios.append(ours / stock)
        phase, depth = "generation" if rows[0]["n_gen"] else "prompt", rows[0]["n_depth"]
        print(f"{cache:5} {phase:10} {depth:6} {stock:8.1f} {ours:8.1f} tokens/s {ratios[-1]:.3f}x")
    return min(ratios) >= LEAST_SPEED


def perplexity(given: argparse.Namespace, cache: str) -> bool:
    agrees = True
    # Prompts, and then few enough tokens at a time for the decode kernels.
    for batch in 512, 4:
        words = command(given, "llama-perplexity", cache, "-f", given.text, "-c", 2048)
        words += ["-ub", str(batch), "--chunks", "8" if batch > 4 else "2"]
        stock, ours, control = (
            float(re.findall(r"PPL = ([\d.]+)", output(words + extra, mode).stderr)[0])
            for mode, extra in SIDES.values()
        )
        changes = f"ours {ours / stock - 1:+.2%}, control {control / stock - 1:+.2%}"
        print(f"{cache:5} batches of {batch:3} {stock:.4f}, {changes}")
        agrees &= abs(ours / stock - 1) <= MOST_PERPLEXITY_CHANGE
    return agrees


@contextmanager
def serving(words: list[str], mode: str, port: int) -> Iterator[str]:
    environment, url = os.environ | {"FATATTN_GGML": mode}, f"http://127.0.0.1:{port}"
    words = [*words, "--port", str(port)]
    with subprocess.Popen(words, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                    break
                time.sleep(0.05)
            yield url
        finally:
            process.kill()


def answers(url: str, prompts: list[str], alternatives: int) -> list[Any]:
    def complete(prompt: str) -> Any:
        body = {"prompt": prompt, "n_predict": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        body |= {"n_probs": alternatives, "cache_prompt": False}
        with urllib.request.urlopen(f"{url}/completion", json.dumps(body).encode()) as response:
            return json.load(response)

    with ThreadPoolExecutor(REQUESTS) as pool:
        return list(pool.map(complete, prompts))


def parting_gaps(stock: list[Any], other: list[Any]) -> Iterator[float]:
    """Between stock's two best tokens, where each text first differs."""
    for texts in zip(stock, other, strict=True):
        for theirs, own in zip(*(text["completion_probabilities"] for text in texts), strict=True):
            if theirs["id"] != own["id"]:
                first, second = (one["logprob"] for one in theirs["top_logprobs"])
                yield first - second
                break


def server(given: argparse.Namespace, cache: str) -> bool:
    text, words = given.text.read_text(), command(given, "llama-server", cache, "-c", 8192)
    prompts = [text[i * PROMPT_CHARACTERS :][:PROMPT_CHARACTERS] for i in range(TEXTS)]
    with ExitStack() as servers:
        urls = {
            side: servers.enter_context(serving(words + extra, mode, given.port + index))
            for index, (side, (mode, extra)) in enumerate(SIDES.items())
        }
        texts = {side: answers(url, prompts, 2) for side, url in urls.items()}
        laps = [
            [
                timeit(partial(answers, urls[side], prompts[:REQUESTS], 0), number=1)
                for side in SIDES
            ]
            for _ in range(LAPS)
        ]
    gaps = {side: sorted(parting_gaps(texts["stock"], texts[side])) for side in ("ours", "control")}
    for side, own in gaps.items():
        print(f"{cache:5} {side:7} {len(own)} texts part, at gaps of", *(f"{x:.2f}" for x in own))
    stock, ours, control = map(statistics.median, zip(*laps, strict=True))
    print(f"{cache:5} {stock:.3f} s, ours {stock / ours:.3f}x, control {stock / control:.3f}x")
    return max(gaps["ours"], default=0) <= NEAR_TIE and stock / ours >= LEAST_SPEED


def main() -> int:
    checks = {check.__name__: check for check in (speed, perplexity, server)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("programs", type=Path, help="llama.cpp's build/bin")
    parser.add_argument("model", type=Path)
    parser.add_argument("--text", type=Path, help="for perplexity and server: 80 kB of English")
    parser.add_argument("--caches", nargs="+", default=CACHES)
    parser.add_argument("--depths", default="0,8192,32768")
    parser.add_argument("--port", type=int, default=8080, help="the first of three")
    given = parser.parse_args()
    if given.check != "speed" and not given.text:
        parser.error(f"{given.check} needs --text")
    return not all([checks[given.check](given, cache) for cache in given.caches])  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
