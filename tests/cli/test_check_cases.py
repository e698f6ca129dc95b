"""The cases of `fatattn check` reach every kernel."""

import json

import pytest

import fatattn
from fatattn._check import cases, runner
from harness import IS_TURING

# How many of each group's kernels a card is given under names of their own.
VARIANTS = {"decode_mma": 12, "decode_simt": 6, "prefill_simt": 3, "cache_simt": 12}
VARIANTS |= {"kda_wgmma": 1, "kda_mma": 14, "kda_simt": 11, "neighbours_simt": 6}
VARIANTS |= {"prefill_aids": 0, "kda_survey": 0, "mla_staging": 0}
VARIANTS |= {"prefill_mma": 16, "prefill_wgmma": 18, "prefill_wgmma_gather": 12}
VARIANTS |= {"mla_mma": 4, "mla_wgmma": 2, "decode_mma_hopper": 35}
VARIANTS |= {"decode_wgmma": 8, "mla_mma_hopper": 2}
VARIANTS |= {"mla_gather_fp8_wgmma": 4, "mla_gather_bf16_wgmma": 2, "mla_gather_simt": 1}
VARIANTS |= {"mla_gather_mma": 8, "mla_gather_cluster": 8}
VARIANTS |= {"indexer_wgmma": 2, "indexer_mma": 2, "indexer_simt": 1}
ON_TURING = VARIANTS | {"decode_mma": 18, "prefill_mma": 7, "mla_mma": 1}


@pytest.mark.gpu
def test_on_this_card(command, info):
    status, text = command("check", "--device", 0, "--json")
    variants = ON_TURING if IS_TURING else VARIANTS
    groups = [name for name in info["devices"][0]["images"] if info["groups"][name]["verified"]]
    assert status == 0
    assert len(json.loads(text)["results"]) == sum(variants[group] for group in groups)


class ChosenError(Exception):
    """Ends a case before it runs, with its kernel's name."""


def test_as_dispatch_would_choose_for_hopper(monkeypatch, info):
    if not all(info["groups"][name]["images"] for name in VARIANTS):
        pytest.skip("this build lacks some of Hopper's kernels")

    def choose(_, operation, likes, options, **arguments):
        decision = fatattn.explain(operation, **arguments | likes, options=options, arch="sm_90")
        raise ChosenError(decision.kernel)

    monkeypatch.setattr(runner.Runner, "__call__", choose)
    monkeypatch.setattr(cases, "library_info", lambda: {"devices": [{"images": {}}]})
    kernels = set()
    for case in cases.cases_of(0, VARIANTS):
        with pytest.raises(ChosenError) as chosen:
            case()
        kernels.add(str(chosen.value))
    assert len(kernels) == sum(VARIANTS.values())
