"""A sample of transformers' causal families. `families.py`, run as a script, tries them all."""

import random

import pytest

pytest.importorskip("transformers")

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


@pytest.mark.parametrize("family", random.Random(0).sample(families.FAMILIES, 16))
def test_a_family_matches_eager_or_is_refused_by_name(family):
    verdict, detail = families.compare(family)
    if verdict == "not built":
        pytest.skip(detail)
    assert verdict != "WRONG", detail


def test_a_wrong_mask_would_be_seen(monkeypatch):
    monkeypatch.setattr(families.fatattn.transformers, "sdpa_mask", lambda **_: None)
    verdict, detail = families.compare("llama")
    assert verdict == "WRONG" and "left_padding" in detail
