"""Models with random weights and a load of prompts, to hold an engine to transformers."""

import torch
import transformers

SIZES = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "max_position_embeddings": 512,
}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
DEEPSEEK = (
    SIZES | LATENT | {"num_key_value_heads": 4, "q_lora_rank": 32, "first_k_dense_replace": 2}
)
CHUNKS = {"attention_chunk_size": 64, "no_rope_layers": [1, 0]}
MODELS = {
    "llama": ("llama", SIZES | {"head_dim": 64}),
    "narrow": ("llama", SIZES | {"head_dim": 48}),
    "gemma2": (
        "gemma2",
        SIZES
        | {
            "head_dim": 32,
            "sliding_window": 24,
            "attn_logit_softcapping": 0.5,
            "hidden_act": "gelu_pytorch_tanh",
            "final_logit_softcapping": None,
        },
    ),
    "sinks": (
        "granite_swa",
        SIZES
        | {"sliding_window": 24, "attention_multiplier": 0.2, "bos_token_id": 1, "eos_token_id": 2},
    ),
    "llama4": (
        "llama4_text",
        SIZES
        | CHUNKS
        | {"head_dim": 32, "intermediate_size_mlp": 128, "interleave_moe_layer_step": 9},
    ),
    "bloom": (
        "bloom",
        {"vocab_size": 300, "hidden_size": 128, "n_head": 4, "initializer_range": 0.1},
    ),
    "deepseek": ("deepseek_v3", DEEPSEEK),
    "sparse": ("deepseek_v32", DEEPSEEK | {"index_n_heads": 32, "index_topk": 128}),
}


def saved_model(folder, name):
    """Gives it in float64."""
    torch.manual_seed(0)
    family, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.save_pretrained(folder)
    if family == "bloom":  # vLLM takes the exact function, where transformers approximates it
        for layer in model.transformer.h:
            layer.mlp.gelu_impl = torch.nn.GELU()
    return model.double().eval()


def prompts_with_a_shared_start():
    """And how many tokens to generate for each."""
    shared = torch.randint(3, 300, [100]).tolist()
    prompts = [
        shared * (index % 2) + torch.randint(3, 300, [length]).tolist()
        for index, length in enumerate([1, 7, 370, 150, 33, 5, 90, 160, 17])
    ]
    return prompts, range(4, 4 + len(prompts))


def worst_log_probability(model, prompts, chosen):
    """The largest error. For each prompt, `chosen` has pairs of a token and its log-probability."""
    errors = []
    for prompt, pairs in zip(prompts, chosen, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + [token for token, _ in pairs]])).logits[0]
        steps = zip(logits[len(prompt) - 1 : -1].log_softmax(-1), pairs, strict=True)
        errors += [abs(row[token] - given) for row, (token, given) in steps]
    assert len(errors) == 72
    return torch.stack(errors).max()
