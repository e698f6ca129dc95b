"""transformers' `generate_batch`, in tiny random models."""

import pytest

import fatattn
from tensors import torch

transformers = pytest.importorskip("transformers", "5.27")
from test_transformers import MODELS, SIZES, Twins  # noqa: E402

LENGTHS, STEPS = [1, 70, 15, 33, 16, 5, 48], 20
# One that changes cached values, and one that tells only its mask of its window.
KINDS = MODELS | {"diffllama": {}, "phimoe": {"sliding_window": 6, "num_local_experts": 2}}


def generate(model, prompts):
    settings = transformers.GenerationConfig(max_new_tokens=STEPS, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        page_size=16, num_blocks=64, max_batch_tokens=40, return_logprobs=True
    )
    results = model.generate_batch(
        prompts, settings, continuous_batching_config=batching, progress_bar=False
    )
    assert [result.error for result in results.values()] == [None] * len(prompts)
    return results.values()


@pytest.mark.parametrize("kind", KINDS)
def test_each_request_gets_the_log_probabilities_of_eager_attention(device, kind):
    torch.manual_seed(0)
    twins = Twins(device, kind, SIZES | KINDS[kind])
    prompts = [torch.randint(1, 99, [length]).tolist() for length in LENGTHS]
    with fatattn.call_log() as log:
        results = generate(twins.ours, prompts)
    for result in results:
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
        with torch.no_grad():
            logits = twins.eager(tokens).logits[0, -STEPS - 1 : -1]
        expected = logits.log_softmax(-1).gather(1, tokens[0, -STEPS:, None])[:, 0]
        error = (torch.tensor(result.logprobs) - expected.cpu()).abs().mean()
        assert error < (1e-5 if device == "cpu" else 0.02)
    # Only layers of full attention have a page table; the others' keys are gathered.
    operations = {row["operation"] for row in log.rows}
    assert operations == ({"attention", "append_kv"} if kind == "llama" else {"attention"})
    assert twins.ours.config._attn_implementation == "fatattn"


def test_a_family_that_needs_masks_is_refused():
    with pytest.raises(fatattn.UnsupportedError, match="doge models need masks"):
        generate(Twins("cpu", "doge", SIZES).ours, [[5, 6, 7]])


def test_other_implementations_are_left_alone():
    model = Twins("cpu", "llama", SIZES).eager
    with fatattn.call_log() as log:
        (result,) = generate(model, [[5, 6, 7]])
    assert len(result.generated_tokens) == STEPS and not log.rows
