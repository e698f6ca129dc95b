"""The whole linear-attention layer, through the stand-ins and in transformers."""

import pytest

import fatattn
from fatattn import compat, reference
from harness import assert_rounded
from tensors import assert_kda, ints, offsets, randn, to_numpy, torch

F = torch.nn.functional


def convolved(x, weight, bias=None):
    """Of [B, C, T], whose first W - 1 tokens are history."""
    wide = [None if each is None else each.double() for each in (x, weight[:, None], bias)]
    return F.conv1d(*wide, groups=len(weight))


def assert_close(result, exact):
    assert_rounded(to_numpy(result), to_numpy(exact))


def test_causal_conv1d_carries_its_state_from_a_prompt_to_steps(device):
    x, weight, bias = randn(device, 2, 16, 44), randn(device, 16, 4), randn(device, 16)
    exact, conv = F.silu(convolved(x, weight, bias)), compat.causal_conv1d
    out, state = conv.causal_conv1d_fn(
        x[..., 3:41], weight, bias, None, x[..., :3], True, None, "silu"
    )
    assert_close(out, exact[..., :38])
    pool = randn(device, 3, 16, 4)
    pool[[2, 0], :, 1:] = state
    for token in slice(41, 43), 43:
        step = conv.causal_conv1d_update(
            x[..., token], pool, weight, bias, "swish", conv_state_indices=ints(device, [2, 0])
        )
        assert_close(step, F.pad(exact, (3, 0))[..., token])
    with pytest.raises(fatattn.UnsupportedError, match="cache_seqlens"):
        conv.causal_conv1d_update(x, pool, weight, cache_seqlens=ints(device, [0, 0]))


def test_causal_conv1d_keeps_sequences_apart(device):
    x, weight = randn(device, 2, 16, 6), randn(device, 16, 3)
    numbers = ints(device, [[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, -1]])
    out = compat.causal_conv1d.causal_conv1d_fn(x, weight, seq_idx=numbers)
    for row, part in (0, slice(2)), (0, slice(2, 6)), (1, slice(5)):
        assert_close(out[row, :, part], convolved(F.pad(x[row, :, part], (2, 0)), weight))
    assert not out[1, :, 5].any()


@pytest.mark.parametrize("state_v_first", [False, True])
def test_fla_keeps_the_states_of_drafts_in_place(device, state_v_first):
    q, k, v, g = (randn(device, 1, 5, 2, 64) for _ in "qkvg")
    inputs = q, k, v, -g.abs(), torch.rand(1, 5, 2, device=device)
    pool, slots = (
        randn(device, 6, 2, 64, 64, dtype=torch.float32),
        ints(device, [[5, 1, 0], [2, 4, 3]]),
    )
    accepted, cuts, ours = (
        ints(device, [3, 2]),
        offsets(device, [2, 3]),
        pool if state_v_first else pool.mT,
    )
    before = ours.clone()
    out, state = compat.fla.ops.kda.fused_recurrent.fused_recurrent_kda_fwd(
        *inputs, initial_state=pool, state_v_first=state_v_first, cu_seqlens=cuts,
        ssm_state_indices=slots, num_accepted_tokens=accepted, use_qk_l2norm_in_kernel=True,
    )  # fmt: skip
    assert state is pool
    assert_kda(
        out, ours, *inputs, initial_state=before, final_state=before, state_indices=slots,
        accepted=accepted, cu_seqlens=cuts, normalize_qk=True,
    )  # fmt: skip


def test_flas_gated_norm(device):
    norm = compat.fla.modules.FusedRMSNormGated(64, eps=0.1, activation="sigmoid", device=device)
    norm.load_state_dict({"weight": randn(device, 64)})
    x, gate = randn(device, 2, 3, 64), randn(device, 6, 64)
    exact = reference.gated_norm(x, gate.view(x.shape), norm.weight, activation="sigmoid", eps=0.1)
    assert_close(norm(x, gate), exact)
    with pytest.raises(fatattn.UnsupportedError, match="residual"):
        norm(x, gate, residual=x)


def hybrid(family, device):
    families = pytest.importorskip("families")
    if family not in families.FAMILIES:
        pytest.skip("this transformers lacks the family")
    fatattn.transformers.register()
    return families, families.small_model(family)[1].to(device)


@torch.no_grad()
@pytest.mark.parametrize(
    "family", ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "kimi_linear"]
)
def test_a_hybrid_model_reaches_the_kernels_only_if_it_chose_fatattn(family, device):
    families, model = hybrid(family, device)
    tokens, logits, operations = torch.randint(3, 90, (2, families.TOKENS), device=device), [], []
    for implementation in "eager", "fatattn", "eager":
        model.set_attn_implementation(implementation)
        with fatattn.call_log() as log:
            logits.append(families.left_padding(model, tokens))
        operations.append({row["operation"] for row in log.rows})
    assert operations == [set(), {"attention", "short_conv", "kda", "gated_norm"}, set()]
    torch.testing.assert_close(
        logits[1], logits[0], rtol=0, atol=2e-3 if device == "cuda" else 1e-4
    )


@torch.no_grad()
def test_a_hybrid_model_compiles_to_one_graph(device):
    model, tokens = hybrid("qwen3_5_text", device)[1], torch.randint(3, 90, (1, 9))
    model.set_attn_implementation("fatattn")
    expected = model(tokens.to(device), use_cache=False).logits
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with fatattn.call_log() as log:
        torch.testing.assert_close(compiled(tokens.to(device), use_cache=False).logits, expected)
    assert "kda" in {row["operation"] for row in log.rows}
