"""Every causal family in transformers' registry, built small and held against eager attention.

`python tests/frameworks/families.py [FAMILY ...]` tries them all, and prints a line for each.
"""

import copy
import dataclasses
import re
import sys
import warnings
from collections import Counter

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fatattn
import fatattn.transformers

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, TOKENS, MOST_PARAMETERS = 99, 21, 30_000_000

_NAMES_BY_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    256: "max_position_embeddings n_positions max_target_positions",
    64: """hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim
        text_hidden_size lru_width attention_hidden_size""",
    32: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_ff dff d_inner
        ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size
        shared_intermediate_size intermediate_size_mlp dense_intermediate_size mamba_head_dim
        mamba_d_head moe_shared_expert_intermediate_size prefix_dense_intermediate_size""",
    16: """head_dim global_head_dim swa_head_dim v_head_dim swa_v_head_dim qk_nope_head_dim d_kv
        kv_channels q_lora_rank kv_lora_rank o_lora_rank index_head_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim hidden_size_per_layer_input mamba_d_state state_size
        ssm_state_size mamba_chunk_size chunk_size swa_qk_nope_head_dim swa_q_lora_rank
        swa_kv_lora_rank indexer_head_dim""",
    8: "qk_rope_head_dim swa_qk_rope_head_dim rotary_dim index_topk indexer_budget",
    6: "sliding_window sliding_window_size attention_chunk_size attention_window_size window_size",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads
        encoder_attention_heads swa_num_attention_heads num_experts num_local_experts
        n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads mamba_n_heads
        mamba_num_heads num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
        depth index_n_heads indexer_n_heads zero_expert_num""",
    2: """num_key_value_heads num_kv_heads swa_num_key_value_heads num_global_key_value_heads
        num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts o_groups
        linear_num_key_heads num_kv_shared_layers""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
}
SMALL = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()} | {
    "initializer_range": 0.1,
    "init_std": 0.1,
    "is_decoder": True,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Where a family's sizes depend on each other, the first of these that builds and runs is taken.
_LATENT = {"num_key_value_heads": 4, "swa_num_key_value_heads": 4, "head_dim": 8}
ATTEMPTS = [
    {},
    _LATENT,
    {"num_key_value_heads": 4},
    {"num_hidden_layers": 10, "num_kv_shared_layers": 2},
    {"num_hidden_layers": None, "num_kv_shared_layers": None},
    {"head_dim": None, "v_head_dim": None},
    {"mamba_d_ssm": 128, "mamba_expand": 2, "num_key_value_heads": 4, "num_hidden_layers": None},
]
# What a family's defaults leave out, or tie to a size that was changed.
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_QWEN4 = {"indexer_kv_heads": 1, "indexer_compress_ratio": 2, "hc_lowrank": 8}
_DOTS3 = {name: size for name, size in (SMALL | _LATENT).items() if name.startswith("swa_")}
NEEDS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 50, "hidden_size_global": 64, "num_hidden_layers": 2},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"rope_theta": 10000.0, "clip_qkv": 8.0},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": _DOTS3 | {"swa_head_dim": 24, "num_key_value_heads": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "kolibri1_1": {"index_num_heads": 2, "index_num_local_tokens": 4, "index_num_sink_tokens": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 32},
    "moshi": {"sliding_window": None},  # its prompts heed it only with a static cache
    "qwen4_exp": _QWEN4,
    "qwen4_exp_text": _QWEN4,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 14, "attention_hidden_size": None},
    "zaya": {"num_experts_per_tok": 1},
}


def small_config(config_class, changes, needs):
    """A change of None keeps that field's default."""
    usual, fields = vars(config_class()), {field.name for field in dataclasses.fields(config_class)}
    settings = {}
    for name, size in (SMALL | changes).items():
        is_list = isinstance(usual.get(name), list) and not name.endswith("token_id")
        if name in fields and size is not None and not is_list:
            settings[name] = size
    settings = {name: value for name, value in (settings | needs).items() if value is not None}
    if "num_key_value_heads" in settings and usual.get("num_key_value_heads") == 1:
        settings["num_key_value_heads"] = 1
    for name in config_class.sub_configs:
        if (part := usual.get(name)) is not None:
            settings[name] = small_config(type(part), changes, needs)
    return config_class(**settings)


def _build(config, implementation):
    return transformers.AutoModelForCausalLM.from_config(
        copy.deepcopy(config),
        attn_implementation=implementation,
        experts_implementation="eager",
        dtype=torch.float32,
    ).eval()


def small_model(family):
    """With eager attention. It raises the first attempt's error if none works."""
    errors = []
    for changes in ATTEMPTS:
        try:
            config = small_config(
                transformers.CONFIG_MAPPING[family], changes, NEEDS.get(family, {})
            )
            with torch.device("meta"):
                if _build(config, "eager").num_parameters() > MOST_PARAMETERS:
                    raise ValueError("it is still too large")
            torch.manual_seed(0)
            model = _build(config, "eager")
            for parameter in model.parameters():  # sinks and gates often start as zeros
                parameter.add_(0.05 * torch.randn_like(parameter))
            if not forward(model, torch.randint(3, VOCABULARY, (2, TOKENS))).isfinite().all():
                raise ValueError("its logits are not finite")
            return config, model
        except Exception as error:
            errors.append(error)
    raise errors[0]


def forward(model, tokens):
    return model(tokens).logits


def left_padding(model, tokens):
    is_real = torch.arange(TOKENS) >= torch.tensor([[0], [13]])
    return _generate(model, tokens, attention_mask=is_real.long().to(tokens.device))


def logits_to_keep(model, tokens):
    counts = [(3, 2), (3, 1), (TOKENS, 5)]
    return torch.cat([model(tokens[:, :n], logits_to_keep=keep).logits for n, keep in counts], 1)


def static_cache(model, tokens):
    settings = {"cache_implementation": "static", "disable_compile": True}
    return torch.cat([_generate(model, tokens[:, :n], **settings) for n in (3, TOKENS)], 1)


def chunked_prompt(model, tokens):
    return _generate(model, tokens, prefill_chunk_size=8)


def prompt_lookup(model, tokens):
    """The prompt holds every token, so there is always a draft."""
    prompt = torch.arange(3, VOCABULARY, device=tokens.device)[None]
    return _generate(model, torch.cat([prompt, prompt[:, :4]], 1), prompt_lookup_num_tokens=3)


def own_cache(model, tokens):
    """Where eager attention gets its usual cache."""
    cache = {}
    if model.config._attn_implementation == "fatattn":
        cache["past_key_values"] = fatattn.transformers.Cache(model.config, TOKENS + 9)
    is_real = (torch.arange(TOKENS) >= torch.tensor([[0], [13]])).long().to(tokens.device)
    return _generate(model, tokens, attention_mask=is_real, disable_compile=True, **cache)


def _generate(model, tokens, **settings):
    """The logits of four steps. Their tokens are forced, so that rounding cannot fork them."""
    first = int(tokens[0, -1]) + 1 - tokens.shape[1]
    result = model.generate(
        tokens,
        **{"attention_mask": torch.ones_like(tokens)} | settings,
        prefix_allowed_tokens_fn=lambda _, so_far: [3 + (first + len(so_far) - 3) % 90],
        max_new_tokens=4,
        do_sample=False,
        num_beams=1,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(result.logits, 1)


MODES = [
    forward,
    left_padding,
    logits_to_keep,
    static_cache,
    chunked_prompt,
    prompt_lookup,
    own_cache,
]


@torch.no_grad()
def compare(family, device="cpu"):
    """A verdict and its detail: "matches", "refused", "no attention", "not built" or "WRONG"."""
    fatattn.transformers.register()
    try:
        config, eager = small_model(family)
    except Exception as error:
        return "not built", repr(error)[:150]
    tokens = torch.randint(3, VOCABULARY, (2, TOKENS)).to(device)
    matched, faults = [], []
    with fatattn.call_log() as log:
        try:
            ours = _build(config, "fatattn")
        except (KeyError, ValueError) as error:  # transformers' own refusal
            return "refused" if "fatattn" in str(error) else "WRONG", repr(error)[:150]
        ours.load_state_dict(eager.state_dict())
        for mode in MODES:
            try:
                expected = mode(eager.to(device), tokens)
            except Exception:  # the family cannot do this at all
                continue
            try:
                error = (mode(ours.to(device), tokens) - expected).norm() / expected.norm()
            except fatattn.UnsupportedError as refusal:
                if mode is not own_cache:
                    return "refused", str(refusal)
            except Exception as failure:
                if mode is own_cache and re.search(
                    "cache of its own|not used by the model", str(failure)
                ):
                    continue  # transformers' own refusals
                faults.append(f"{mode.__name__}: {failure!r:.200}")
            else:
                matched.append(mode.__name__)
                faults += [] if error < 1e-4 else [f"{mode.__name__}: off by {error:.2g}"]
    if faults:
        return "WRONG", "; ".join(faults)
    has_attended = any(row["operation"] == "attention" for row in log.rows)
    return "matches" if has_attended else "no attention", " ".join(matched)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = Counter()
    for name in sys.argv[1:] or FAMILIES:
        verdict, detail = compare(name, "cuda" if torch.cuda.is_available() else "cpu")
        counts[verdict] += 1
        print(f"{name:28} {verdict:13} {detail}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    sys.exit(counts["WRONG"] > 0)
