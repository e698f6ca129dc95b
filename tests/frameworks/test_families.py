"""A sample of transformers' causal families. `families.py`, run as a script, tries them all."""

import random

import pytest

pytest.importorskip("transformers")

import torch

import families

# These do something unusual with masks, queries or sinks.
UNUSUAL = [
    "blt",
    "deepseek_v4",
    "deepseek_v32",
    "gemma4_text",
    "inkling2_loop_text",
    "gpt_oss",
    "recurrent_gemma",
]
pytestmark = pytest.mark.filterwarnings("ignore::fatattn.FallbackWarning")


@pytest.mark.parametrize("family", UNUSUAL)
def test_an_unusual_family_matches_eager(device, family):
    if family not in families.FAMILIES:
        pytest.skip("this transformers lacks it")
    verdict, detail = families.compare(family, device)
    assert verdict == "matches" and "logits_to_keep" in detail, detail


# Linear layers beside and within attention's, chunks, and a length that is used after the update.
@pytest.mark.parametrize("family", ["qwen3_next", "falcon_h1", "llama4_text", "inkling_text"])
def test_our_cache_serves_unusual_layers(family, monkeypatch):
    pytest.importorskip("transformers", "5.27")
    monkeypatch.setattr(families, "MODES", [families.own_cache])
    assert families.compare(family) == ("matches", "own_cache")


@pytest.mark.parametrize("family", random.Random(0).sample(families.FAMILIES, 16))
def test_a_family_matches_eager_or_is_refused_by_name(family):
    verdict, detail = families.compare(family)
    if verdict == "not built":
        pytest.skip(detail)
    assert verdict != "WRONG", detail


def test_a_wrong_mask_would_be_seen(monkeypatch):
    monkeypatch.setattr("fatattn.transformers._masks.sdpa_mask", lambda **_: None)
    verdict, detail = families.compare("llama")
    assert verdict == "WRONG" and "left_padding" in detail


@pytest.mark.parametrize("mask_type", [None, torch.bool, torch.float32])
def test_selected_keys_count_even_if_the_mask_lacks_them(device, mask_type):
    """As transformers 5.17 passes them."""
    q, k, v = torch.randn(3, 2, 4, 70, 16, device=device)
    indices = torch.randint(-1, 70, (2, 70, 6), device=device)
    indices[..., 0] = 0
    causal = torch.ones(70, 70, device=device).tril().bool().expand(2, 1, -1, -1)
    lowest = torch.finfo(torch.float32).min
    mask = {None: None, torch.bool: causal, torch.float32: ~causal * lowest}[mask_type]
    attend = families.fatattn.transformers._attention.attend
    out, _ = attend(None, q, k, v, mask, is_causal=True, indices=indices)
    chosen = (indices[:, None, :, :, None] == torch.arange(70, device=device)).any(-2)
    scores = (q.double() @ k.double().mT / 4).masked_fill(~(chosen & causal), -torch.inf)
    assert (out.transpose(1, 2) - scores.softmax(-1) @ v.double()).abs().max() < 1e-5
