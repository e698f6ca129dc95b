"""The example of a sparse layer, against transformers' own layer."""

import copy
import runpy

import pytest

from programs import ROOT
from tensors import torch

pytest.importorskip("transformers.models.deepseek_v32.modeling_deepseek_v32")
EXAMPLE = str(ROOT / "examples/sparse_layer.py")


def relative_error(result, exact):
    return float((result - exact).norm() / exact.norm())


@torch.inference_mode()
def test_a_prompt_and_steps_agree_with_transformers(device):
    example = runpy.run_path(EXAMPLE)
    model = example["small_model"]().bfloat16().float()
    theirs, top = model.layers[0].self_attn, model.config.index_topk
    ours = example["SparseLayer"](copy.deepcopy(theirs).to(device, torch.bfloat16), 2, 200)
    rotary = copy.deepcopy(model.rotary_emb).to(device)
    embeddings, seen = torch.randn(2, 200, 256), {}

    outs, slots = [], []
    for x in model.layers[0].input_layernorm(embeddings).split([150, 46, 1, 3], 1):
        outs.append(ours(x.to(device, torch.bfloat16), rotary).cpu())
        slots.append(ours.indices.cpu())
    out, slots = torch.cat(outs, 1).float(), torch.cat(slots, 1)[:, top:]
    place_of_page = ours.page_table.cpu().flatten().argsort() % ours.page_table.shape[1]
    positions = place_of_page[slots // 64] * 64 + slots % 64

    def choose_as_we_did(_module, _inputs, chosen):
        seen["chosen"] = chosen[:, top:]
        return torch.cat([chosen[:, :top], positions.to(chosen.dtype)], 1)

    theirs.register_forward_hook(lambda _module, _inputs, result: seen.update(out=result[0]))
    with theirs.indexer.register_forward_hook(choose_as_we_did):
        model(inputs_embeds=embeddings, use_cache=False)
    # Theirs are not rounded to fp8, which moves the last few choices, and each value by 2.7% RMS.
    shared = (positions[..., None] == seen["chosen"][..., None, :]).any(-1).float().mean(-1)
    assert shared.mean() > 0.97 and shared.min() > 0.9
    assert relative_error(out, seen["out"]) < 0.05
    assert relative_error(out[:, -4:], seen["out"][:, -4:]) < 0.05


def test_it_runs(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("append_latent", "select_keys", "sparse_mla"))
