"""The MLA and delta-rule interfaces against float64, and standing in for a real package."""

import pytest

import fatattn
from fatattn import compat
from fatattn._accuracy import rms_error
from programs import python
from tensors import (
    assert_attention,
    assert_kda,
    assert_lse,
    assert_tuned,
    ints,
    offsets,
    randn,
    to_numpy,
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
    if form == "chunk":
        assert_tuned(kernels, device)


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
@pytest.mark.parametrize(
    ("has_rate", "lower_bound"), [(True, None), (True, -5.0), (False, -3.0), (False, None)]
)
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


FLA_FUNCTIONS = [
    f"{form}_{rule}"
    for form in ("chunk", "fused_recurrent")
    for rule in ("kda", "gated_delta_rule")
]


def fla_inputs(device, name, tokens, dtype=torch.float16):
    q, k, v, g = randn(device, 4, 1, tokens, 2, 64, dtype=dtype)
    g = torch.nn.functional.logsigmoid(g.float() if "kda" in name else g[..., 0].float()) / 10
    beta = floats(device, 1, tokens, 2).sigmoid()
    return {"q": q, "k": torch.nn.functional.normalize(k, dim=-1), "v": v, "g": g, "beta": beta}


@pytest.mark.parametrize("name", FLA_FUNCTIONS)
def test_fla_with_an_fp16_state_and_tokens_of_no_sequence(device, name):
    inputs, cuts = fla_inputs(device, name, 4), offsets(device, [1, 1])
    start = randn(device, 2, 2, 64, 64, dtype=torch.float16)
    torch.full_like(inputs["v"], torch.nan)  # for the allocator to hand out again
    out, state = getattr(compat.fla, name)(
        **inputs, initial_state=start, cu_seqlens=cuts, output_final_state=True
    )
    assert_kda(out, state.mT, **inputs, initial_state=start.mT, cu_seqlens=cuts)
    assert not out[:, 2:].any() and state.dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", FLA_FUNCTIONS[2:])
def test_fla_recurrent_functions_meet_its_own_tolerance(device, name, dtype):
    inputs = fla_inputs(device, name, 1024, dtype)
    inputs["v"] = inputs["v"].half()
    results = getattr(compat.fla, name)(**inputs, output_final_state=True, state_v_first=True)
    exact = fatattn.reference.kda(**inputs)
    assert results[0].dtype == torch.float16
    assert max(map(rms_error, map(to_numpy, results), exact)) < 0.0005


@pytest.mark.parametrize("has_rate", [True, False])
def test_fla_adds_gk_to_the_activated_gate(device, has_rate):
    inputs, gk = fla_inputs(device, "gdn", 50), -torch.rand(1, 50, 2, 64, device=device) / 9
    a_log, dt_bias = floats(device, 2) * has_rate, floats(device, 2)
    out, state = compat.fla.fused_recurrent_gated_delta_rule(
        **inputs, gk=gk, use_gate_in_kernel=True, A_log=a_log if has_rate else None,
        dt_bias=dt_bias, output_final_state=True,
    )  # fmt: skip
    gate = -a_log.exp() * (inputs["g"].double() + dt_bias).exp().log1p()
    assert_kda(out, state.mT, **inputs | {"g": gate[..., None] + gk})


@pytest.mark.parametrize("name", ["use_gate_in_kernel", "state_v_first", "output_final_state"])
def test_fla_refuses_text_for_a_flag(name):
    with pytest.raises(TypeError, match=f"{name} must be True or False"):
        compat.fla.chunk_kda(*delta_inputs("cpu"), **{name: "False"})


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


def test_inner_modules_and_versions_are_there_too():
    python("""
        import importlib.metadata
        from fatattn.compat import install
        install("fla", "flash_attn", "flash_attn_interface", "flash_mla", "sgl_kernel")
        import fla, flash_attn_3, flash_attn_interface, flash_mla
        from fla.ops.gated_delta_rule.chunk import chunk_gated_delta_rule
        from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule
        from fla.ops.kda.chunk import chunk_kda
        from fla.ops.kda.fused_recurrent import fused_recurrent_kda
        from flash_attn.ops.triton.rotary import apply_rotary
        from flash_attn_3.flash_attn_interface import flash_attn_func
        from flash_mla.flash_mla_interface import flash_mla_with_kvcache
        from sgl_kernel.attention import cutlass_mla_decode
        assert flash_attn_func is flash_attn_interface.flash_attn_func
        assert chunk_kda is fla.chunk_kda
        assert flash_mla_with_kvcache is flash_mla.flash_mla_with_kvcache
        assert importlib.metadata.version("flash-linear-attention") == fla.__version__ == "0.6.2"
        assert importlib.metadata.version("flash_attn") == "2.8.4"
    """)


@pytest.mark.parametrize("is_early", [True, False], ids=["before transformers", "after it"])
def test_transformers_finds_the_stand_ins(device, is_early):
    pytest.importorskip("transformers")
    python(f"""
        import fatattn, fatattn.compat, pytest, torch
        if not {is_early}:
            from transformers.utils import is_flash_attn_2_available
            assert not is_flash_attn_2_available()
        fatattn.compat.install("flash_attn", "flash_attn_3")
        from transformers import AutoModelForCausalLM, LlamaConfig

        def model(name):
            torch.manual_seed(0)
            config = LlamaConfig(vocab_size=99, hidden_size=64, intermediate_size=64,
                                 num_hidden_layers=2, num_attention_heads=2, initializer_range=0.2)
            settings = {{"attn_implementation": name, "dtype": torch.float16}}
            return AutoModelForCausalLM.from_config(config, **settings)

        for name in ("flash_attention_2", "flash_attention_3"):
            if not torch.cuda.is_available():  # it finds the package, and then asks for a GPU
                with pytest.raises(Exception, match="not available on CPU"):
                    model(name)
            elif {device == "cuda"}:
                tokens = torch.randint(99, (2, 20)).cuda()
                is_real = torch.arange(20).cuda() >= torch.tensor([[0], [7]]).cuda()
                with torch.no_grad(), fatattn.call_log() as log:
                    ours, eager = (model(each).cuda()(tokens, is_real).logits[is_real]
                                   for each in (name, "eager"))
                assert log.rows and (ours - eager).norm() < 0.01 * eager.norm()
    """)
