"""Tiny random models give eager attention's logits, after one registration call."""

import copy

import pytest

import fatattn
from tensors import assert_tuned, torch

transformers = pytest.importorskip("transformers")
fatattn.transformers.register()

SIZES = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gemma3_text": WINDOWS | {"query_pre_attn_scalar": 9},
    "gpt_oss": WINDOWS | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "head_dim": 8,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
}


class Twins:
    """One model with eager attention in fp32, and with fatattn in the device's usual type."""

    def __init__(self, device, kind, settings, family=transformers.AutoModelForCausalLM):
        config = transformers.AutoConfig.for_model(kind, **settings)
        self.device, self.dtype = device, torch.float32 if device == "cpu" else torch.float16
        build = {"dtype": self.dtype, "experts_implementation": "eager"}
        self.ours, self.eager = (
            family.from_config(copy.deepcopy(config), attn_implementation=name, **build).eval()
            for name in ("fatattn", "eager")
        )
        self.eager.load_state_dict(self.ours.state_dict())
        self.ours.to(device)
        self.eager.float().to(device)

    def assert_agree(self, logits_of):
        with torch.no_grad():
            actual, expected = logits_of(self.ours).float(), logits_of(self.eager)
        error = (actual - expected).norm() / expected.norm()
        assert error < (1e-5 if self.dtype == torch.float32 else 0.01)


@pytest.fixture(params=MODELS)
def twins(request, device):
    return Twins(device, request.param, SIZES | MODELS[request.param])


@pytest.mark.parametrize("lengths", [[3, 17], [17, 17], [4]])
@pytest.mark.parametrize("is_static", [False, True])
def test_a_prompt_and_then_steps(twins, kernels, lengths, is_static):
    prompt, steps = max(lengths), 4
    tokens = torch.randint(1, 99, (len(lengths), prompt + steps), device=twins.device)
    is_real = torch.arange(prompt + steps) >= prompt - torch.tensor(lengths)[:, None]
    is_real = is_real.to(twins.device)
    positions = (is_real.cumsum(1) - 1).clamp(min=0)

    def logits_of(model):
        cache = transformers.DynamicCache(config=model.config)
        if is_static:
            cache = transformers.StaticCache(config=model.config, max_cache_len=32)
        parts = []
        for end in range(prompt, prompt + steps + 1):
            new = slice(end - 1 if parts else 0, end)
            inputs = {"attention_mask": is_real[:, :end], "position_ids": positions[:, new]}
            parts.append(model(tokens[:, new], past_key_values=cache, **inputs).logits)
        return torch.cat(parts, 1)[is_real]

    twins.assert_agree(logits_of)
    assert len(kernels) == 2 * (1 + steps)
    assert_tuned(kernels, twins.device)


def test_packed_position_ids(twins):
    tokens = torch.randint(1, 99, (1, 20), device=twins.device)
    positions = torch.tensor([[*range(7), *range(13)]], device=twins.device)
    twins.assert_agree(lambda model: model(tokens, position_ids=positions, use_cache=False).logits)


def test_a_callers_own_mask_with_rows_that_see_nothing(device):
    twins = Twins(device, "llama", SIZES)
    tokens = torch.randint(1, 99, (1, 70), device=device)
    is_seen = torch.ones(1, 1, 70, 70, dtype=torch.bool, device=device).tril()
    is_seen[..., :3] = False

    def logits_of(model):
        mask = torch.where(is_seen, 0, torch.finfo(model.dtype).min).to(model.dtype)
        return model(tokens, attention_mask=mask).logits[:, 3:]

    twins.assert_agree(logits_of)


def test_the_lowest_float_becomes_minus_infinity_only_where_that_changes_nothing(device):
    lowest = torch.finfo(torch.float16).min
    mask = torch.tensor([[0, lowest, -3], [lowest] * 3], dtype=torch.float16, device=device)
    assert fatattn.transformers._attention._hiding(mask).tolist() == [
        [0, -torch.inf, -3],
        [lowest] * 3,
    ]


def test_cumulative_lengths_separate_sequences(device):
    twins = Twins(device, "llama", SIZES)
    tokens = torch.randint(1, 99, (1, 20), device=device)
    positions = torch.tensor([[*range(7), *range(13)]], device=device)
    cuts = torch.tensor([0, 7, 20], device=device)

    def logits_of(model):
        if model is twins.eager:
            return torch.cat([model(part).logits for part in tokens.split([7, 13], 1)], 1)
        return model(tokens, position_ids=positions, cu_seq_lens_q=cuts, cu_seq_lens_k=cuts).logits

    twins.assert_agree(logits_of)


def test_an_encoder_decoder_with_position_biases(device):
    sizes = {
        "vocab_size": 99,
        "d_model": 32,
        "d_kv": 16,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
    }
    twins = Twins(device, "t5", sizes, transformers.AutoModelForSeq2SeqLM)
    tokens = torch.randint(1, 99, (2, 12), device=device)
    is_real = torch.arange(12, device=device) < torch.tensor([[12], [5]], device=device)
    twins.assert_agree(lambda model: model(tokens, is_real, decoder_input_ids=tokens[:, :7]).logits)


def test_a_model_compiles_to_one_graph(device):
    twins = Twins(device, "gemma2", SIZES | MODELS["gemma2"])
    twins.ours = torch.compile(twins.ours, fullgraph=True, backend="aot_eager")
    tokens = torch.randint(1, 99, (2, 12), device=device)
    twins.assert_agree(lambda model: model(tokens, use_cache=False).logits)


def test_what_cannot_work_is_named():
    tokens = torch.ones(1, 4, dtype=torch.long)
    model = Twins("cpu", "llama", SIZES | {"attention_dropout": 0.1}).ours
    with pytest.raises(fatattn.UnsupportedError, match="output_attentions"):
        model(tokens, output_attentions=True)
    with pytest.raises(RuntimeError, match="forward only"):
        model(tokens).logits.sum().backward()
    with pytest.raises(fatattn.UnsupportedError, match="dropout"):
        model.train()(tokens)
    with pytest.raises(ValueError, match="bloom models compute attention themselves"):
        Twins("cpu", "bloom", {"vocab_size": 99}).ours(tokens)
