"""The MLA and delta-rule interfaces against float64, and standing in for a real package."""

import pytest

import fatattn
from fatattn import compat
from programs import python
from tensors import (
    assert_attention,
    assert_kda,
    assert_lse,
    assert_tuned,
    ints,
    offsets,
    randn,
    torch,
)


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_flash_mla(device, kernels, kv_heads):
    q, cache = randn(device, 3, 2, 16, 576), randn(device, 6, 64, kv_heads, 576)
    table, lengths = ints(device, [[4, 1], [0, 5], [3, 2]]), ints(device, [100, 0, 1])
    metadata = compat.flash_mla.get_mla_metadata(lengths, 32, kv_heads)
    call = q, cache, table, lengths, 512, *metadata
    out, lse = compat.flash_mla.flash_mla_with_kvcache(*call, causal=True)
    paged = {"page_table": table, "kv_lens": lengths, "causal": True}
    assert_attention(out, q, cache, cache[..., :512], **paged)
    assert_lse(lse, float("inf"), q, cache, cache[..., :512], **paged)
    assert_tuned(kernels, device)
    for name in ("indices", "attn_sink", "is_fp8_kvcache", "topk_length"):
        with pytest.raises(fatattn.UnsupportedError, match=name):
            compat.flash_mla.flash_mla_with_kvcache(*call, **{name: True})


@pytest.mark.parametrize("splits", [(), (-1,), (3,)])
def test_sgl_kernel(device, kernels, splits):
    q_nope, q_pe = randn(device, 16, 2, 512).transpose(0, 1), randn(device, 2, 16, 64)
    cache, lengths = randn(device, 16, 16, 576), ints(device, [128, 37])
    table = torch.randperm(16, device=device).int().view(2, 8)
    size = compat.sgl_kernel.cutlass_mla_get_workspace_size(128, 2)
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    call = q_nope, q_pe, cache, lengths, table, workspace, 0.07, *splits
    out = compat.sgl_kernel.cutlass_mla_decode(*call)
    inputs = torch.cat([q_nope, q_pe], -1)[:, None], cache[:, :, None], cache[:, :, None, :512]
    assert_attention(out[:, None], *inputs, scale=0.07, page_table=table, kv_lens=lengths)
    assert out.is_contiguous()
    assert_tuned(kernels, device)


def delta_inputs(device, dim=128):
    return [*randn(device, 4, 1, 70, 2, dim), randn(device, 1, 70, 2)]


def floats(device, *shape):
    return randn(device, *shape, dtype=torch.float32)


def test_flash_kda(device, kernels):
    inputs, cuts = delta_inputs(device), offsets(device, [23, 47]).long()
    a_log, dt_bias, start = (
        floats(device, 2),
        floats(device, 2, 128),
        floats(device, 2, 2, 128, 128),
    )
    out, state = torch.full_like(inputs[2], torch.nan), torch.full_like(start, torch.nan)
    assert compat.flash_kda.fwd(*inputs, 0.1, out, a_log, dt_bias, -5.0, start, state, cuts) is None
    assert_kda(
        out, state, *inputs, scale=0.1, a_log=a_log, dt_bias=dt_bias, lower_bound=-5.0,
        beta_logits=True, normalize_qk=True, initial_state=start, cu_seqlens=cuts,
    )  # fmt: skip
    assert_tuned(kernels, device)


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
@pytest.mark.parametrize("rule", ["kda", "gated_delta_rule"])
def test_fla_defaults_to_activated_gates_and_a_transposed_state(device, kernels, form, rule):
    q, k, v, g, beta = delta_inputs(device, 64)
    g = -(g if rule == "kda" else g[..., 0]).float().sigmoid()
    k, beta, start = (
        torch.nn.functional.normalize(k, dim=-1),
        beta.sigmoid(),
        floats(device, 1, 2, 64, 64),
    )
    function = getattr(compat.fla, f"{form}_{rule}")
    out, state = function(q, k, v, g=g, beta=beta, initial_state=start, output_final_state=True)
    assert_kda(out, state.mT, q, k, v, g, beta, initial_state=start.mT)
    assert state.is_contiguous() and function(q, k, v, g=g, beta=beta)[1] is None
    assert_tuned(kernels, device)


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
@pytest.mark.parametrize(("has_rate", "lower_bound"), [(True, None), (True, -5.0), (False, -3.0)])
def test_fla_gates_in_the_kernel(device, form, has_rate, lower_bound):
    *inputs, beta = delta_inputs(device, 64)
    a_log, dt_bias, cuts = (
        floats(device, 2) * has_rate,
        floats(device, 128),
        offsets(device, [1, 69]),
    )
    out, state = getattr(compat.fla, f"{form}_kda")(
        *inputs, beta, A_log=a_log if has_rate else None, dt_bias=dt_bias, lower_bound=lower_bound,
        use_gate_in_kernel=True, use_qk_l2norm_in_kernel=True, use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=not has_rate, output_final_state=True, state_v_first=True, cu_seqlens=cuts,
    )  # fmt: skip
    assert_kda(
        out, state, *inputs, beta.float().sigmoid() * (2 - has_rate), a_log=a_log,
        dt_bias=dt_bias.view(2, 64), lower_bound=lower_bound, normalize_qk=True, cu_seqlens=cuts,
    )  # fmt: skip


@pytest.mark.parametrize("name", ["cp_context", "return_intermediate_states", "made_up"])
def test_fla_names_what_it_refuses(name):
    with pytest.raises((TypeError, fatattn.UnsupportedError), match=name):
        compat.fla.chunk_kda(*delta_inputs("cpu"), **{name: True})


def test_real_names_are_taken_only_on_request():
    python("""
        import sys, types, pytest
        from fatattn import compat
        from fatattn.compat import flash_attn as ours
        assert "flash_attn" not in sys.modules

        sys.modules["flash_kda"] = types.ModuleType("flash_kda")
        with pytest.raises(RuntimeError, match="flash_kda has already been imported"):
            compat.install("flash_attn", "flash_kda")
        with pytest.raises(ValueError, match="'xformers' has no stand-in"):
            compat.install("xformers")
        assert "flash_attn" not in sys.modules

        compat.install("flash_attn", "fla")
        compat.install("flash_attn")
        import flash_attn.layers.rotary
        from fla.ops.kda import chunk_kda
        from flash_attn.flash_attn_interface import flash_attn_func
        assert flash_attn is ours and flash_attn_func is ours.flash_attn_func
        assert chunk_kda is compat.fla.chunk_kda and "flash_mla" not in sys.modules
    """)
