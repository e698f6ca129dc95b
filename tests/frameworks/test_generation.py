"""A real model, decoded step by step, against eager attention. For a model of your own:

pytest tests/frameworks/test_generation.py -s --model NAME_OR_FOLDER [--model-dtype bfloat16]
"""

import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import fatattn
from programs import ROOT, run
from tensors import assert_tuned, torch

transformers = pytest.importorskip("transformers")
fatattn.transformers.register()

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULTS = {"cpu": (SMOLLM, "float32"), "cuda": ("EleutherAI/pythia-14m", "float16")}
PROMPT, STEPS = 40, 320
TEXT = (ROOT / "tests/data/story.txt").read_text()


def eager_in_fp32(module, *inputs, **settings):
    """The model's own eager attention. In 16 bits it is no reference: Pythia's scores overflow."""
    eager = sys.modules[type(module).__module__].eager_attention_forward
    out, _ = eager(module, *(x if x is None else x.float() for x in inputs), **settings)
    return out.to(inputs[0].dtype), None


transformers.AttentionInterface.register("eager_in_fp32", eager_in_fp32)
transformers.AttentionMaskInterface.register("eager_in_fp32", transformers.masking_utils.eager_mask)


def load(name, dtype, device, rows=1):
    """The model, and the text as rows that each start at another place in it."""
    name = str(Path(name).expanduser())
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    assert tokens.shape[1] > PROMPT + STEPS
    tokens = torch.cat([tokens.roll(-row * tokens.shape[1] // rows) for row in range(rows)])
    return model.to(device), tokens[:, : PROMPT + STEPS + 1].to(device)


@torch.no_grad()
def decode(model, attention, tokens, after_step=None):
    """Gives the logits of each step. `after_step` may choose the next tokens."""
    model.set_attn_implementation(attention)
    cache, logits = transformers.DynamicCache(config=model.config), []
    for end in range(PROMPT, tokens.shape[1]):
        new = tokens[:, end - 1 if logits else 0 : end]
        logits.append(model(new, past_key_values=cache, logits_to_keep=1).logits[:, -1].float())
        if after_step:
            after_step(end, logits[-1])
    return torch.stack(logits, 1)


def perplexity(logits, tokens):
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, PROMPT:].flatten())
    return loss.exp().item()


def first_difference(ours, eager):
    differs = (ours.argmax(1) != eager.argmax(1)).nonzero().flatten().tolist()
    if not differs:
        return "greedy decoding never differs"
    step = differs[0]
    margin = eager[step].max() - eager[step, ours[step].argmax()]
    return f"greedy decoding first differs at step {step}, where eager's margin is {margin:.4f}"


def test_parity(device, kernels, request, capsys):
    name, dtype = DEFAULTS[device]
    name = request.config.getoption("--model") or name
    dtype = request.config.getoption("--model-dtype") or dtype
    # In 16 bits, one flipped rounding moves a token's loss a lot, so more tokens are averaged.
    model, text = load(name, dtype, device, 1 if dtype == "float32" else 16)
    # A last row follows what eager attention generates.
    tokens, calls = torch.cat([text, text[:1]]), []

    def generate(end, logits):
        tokens[-1, end] = logits[-1].argmax()

    eager = decode(model, "eager_in_fp32", tokens, generate)
    on_gpu = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    with on_gpu if device == "cuda" else nullcontext():
        ours = decode(model, "fatattn", tokens, lambda *_: calls.append(len(kernels)))

    scores = perplexity(ours[:-1], text), perplexity(eager[:-1], text)
    with capsys.disabled():
        print(f"\n{name}, {model.dtype} on {device}, {STEPS} steps, {sorted(set(kernels))}:")
        print("perplexity {:.4f}, and {:.4f} with eager attention;".format(*scores))
        print(first_difference(ours[-1], eager[-1]))
    assert abs(scores[0] / scores[1] - 1) < 0.005
    assert calls == [calls[0] * (1 + step) for step in range(1 + STEPS)]
    assert_tuned(kernels, device)
    if device == "cuda":
        launched = [event.name() for event in on_gpu.profiler.kineto_results.events()]
        decoded = sum("MmaEngine" in kernel for kernel in launched)
        assert decoded >= sum(kernel.startswith("decode_mma") for kernel in kernels)
        assert sum("fatattn::" in kernel for kernel in launched) >= len(kernels)


def test_quantized_caches(capsys):
    """Every token attends to quantized keys and values, as it would step by step."""
    model, tokens = load(SMOLLM, "float32", "cpu")
    scores = {}
    for formats in (["fp32"] * 2, ["fp8_e4m3"] * 2, ["q8_0"] * 2, ["q8_0", "q4_0"], ["q4_0"] * 2):

        def attend(module, *inputs, formats=formats, **_):
            q, k, v = (x.transpose(1, 2) for x in inputs[:3])
            k, v = fatattn.quantize(k, formats[0]), fatattn.quantize(v, formats[1])
            named = dict(zip(["k_format", "v_format"], formats, strict=True))
            return fatattn.attention(q, k, v, causal=True, **named), None

        transformers.AttentionInterface.register("quantized", attend)
        model.set_attn_implementation("quantized")
        with torch.no_grad():
            scores["/".join(formats)] = perplexity(model(tokens).logits[:, PROMPT - 1 : -1], tokens)
    with capsys.disabled():
        print("\nperplexity by K/V format:", {name: round(x, 3) for name, x in scores.items()})
    assert abs(scores["q8_0/q8_0"] / scores["fp32/fp32"] - 1) < 0.01
    assert scores["q8_0/q8_0"] < scores["q4_0/q4_0"] < 2 * scores["fp32/fp32"]

    pytest.importorskip("transformers", "5.27")
    model.set_attn_implementation("fatattn")
    cache = fatattn.transformers.Cache(model.config, tokens.shape[1], "q4_0")
    with torch.no_grad():
        logits = model(tokens, past_key_values=cache).logits[:, PROMPT - 1 : -1]
    assert perplexity(logits, tokens) == pytest.approx(scores["q4_0/q4_0"], rel=0.005)


def test_the_example_generates_what_transformers_does(device):
    name, prompt = DEFAULTS[device][0], "one, two, three, " * 4 + "one, two,"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(prompt, return_tensors="pt")
    expected = load(name, "float32", "cpu")[0].generate(
        **inputs, max_new_tokens=20, do_sample=False
    )
    example = [sys.executable, ROOT / "examples/generate.py", "--model", name, "--tokens", 20]
    assert run(*example, "--device", device, prompt).stdout.strip() == tokenizer.decode(expected[0])
