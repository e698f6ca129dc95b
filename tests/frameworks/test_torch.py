"""fatattn.torch: custom operators, compilation, graphs and PyTorch's own attention signature."""

import pytest

import fatattn
from tensors import assert_attention, assert_tuned, ints, offsets, randn, torch

ours = pytest.importorskip("fatattn.torch")


def calls(device):
    """For each case, an operation and its arguments."""
    q, k, v = randn(device, 2, 5, 4, 64), randn(device, 2, 40, 2, 64), randn(device, 2, 40, 2, 32)
    rule = [*(randn(device, 1, 20, 2, 64) for _ in "qkvg"), randn(device, 1, 20, 2)]
    gates = {"a_log": torch.zeros(2, device=device), "normalize_qk": True, "beta_logits": True}
    gates["cu_seqlens"] = offsets(device, [7, 13])
    pool = randn(device, 3, 2, 64, 64, dtype=torch.float32)
    blocks, scales = fatattn.quantize(v, "q8_0"), torch.tensor([0.5, 2], device=device)
    slots = ints(device, [3, -1, 50, 7, 0])
    latents = torch.zeros(2, 32, 656, dtype=torch.uint8, device=device)
    index_keys = torch.zeros(2, 32, 132, dtype=torch.uint8, device=device)
    for cache, dim, format in (latents, 576, "fp8_ds_mla"), (index_keys, 128, "fp8_ds_index"):
        every_slot = ints(device, range(64))
        fatattn.append_latent(randn(device, 64, dim), cache, every_slot, cache_format=format)
    return {
        "attention": (
            "attention",
            (q, k, v),
            {"causal": True, "window": (9, None), "softcap": 5.0},
        ),
        "quantized": (
            "attention",
            (q, k, blocks),
            {"v_format": "q8_0", "k_scale": scales, "v_scale": 0.5, "return_lse": True},
        ),
        "mla": (
            "mla",
            (randn(device, 2, 1, 8, 576), randn(device, 2, 30, 576)),
            {"scale": 0.1, "kv_lens": ints(device, [30, 4]), "return_lse": True},
        ),
        "sparse_mla": (
            "mla",
            (randn(device, 1, 8, 576), latents),
            {"scale": 0.1, "cache_format": "fp8_ds_mla", "indices": slots[None]}
            | {"index_lens": slots[:1], "sinks": q[0, 0, 0, :8], "return_lse": True}
            | {"extra_cache": latents[1:], "extra_indices": slots[None, 2:]},
        ),
        "fp8_mla": (
            "mla",
            (randn(device, 2, 1, 8, 576), latents[..., :512].repeat(1, 1, 2)[..., :576]),
            {"scale": 0.1, "cache_format": "fp8_e4m3", "cache_scale": scales[:1] / 100},
        ),
        "append_latent": (
            "append_latent",
            (randn(device, 5, 512), latents, slots),
            {"k_rope": q[0, :, 0], "cache_format": "fp8_ds_mla"},
        ),
        "select_keys": (
            "select_keys",
            (
                randn(device, 1, 5, 4, 128).to(torch.float8_e4m3fn).view(torch.uint8),
                q[:1, ..., 0].float(),
                index_keys,
            ),
            {"top": 9, "page_table": ints(device, [[1, 0]]), "kv_lens": slots[2:3]},
        ),
        "kda": ("kda", rule, gates),
        "kda_in_place": (
            "kda",
            rule,
            gates | {"initial_state": pool, "final_state": pool, "state_indices": slots[3:] // 3},
        ),
        "append_kv": (
            "append_kv",
            (k[0, :5], v[0, :5], k + 1, blocks, slots),
            {"v_format": "q8_0"},
        ),
        "rotary": (
            "append_kv",
            (k[0, :5], v[0, :5], k + 1, blocks, slots),
            {"v_format": "q8_0", "q": q[0], "positions": slots % 40, "k_norm": k[1, 0, 0]}
            | {"cos": v[0, :, 0], "sin": v[0, :, 1], "interleaved": True},
        ),
        "drafts": (
            "kda",
            [x[:, :2] for x in rule],
            {"initial_state": pool, "final_state": pool, "normalize_qk": True}
            | {"state_indices": slots[None, 3:] // 3, "accepted": slots[:1]},
        ),
        "short_conv": ("short_conv", (q[:, :, 0], q[0, 0].T, None), {"activation": None}),
        "conv_in_place": ("short_conv", (q[:, :, 0], q[0, 0].T, k[:, :3, 0].mT.clone()), {}),
        "gated_norm": ("gated_norm", (q, q + 1, k[0, 0, 0]), {"activation": "sigmoid", "eps": 0.1}),
        "quantize": ("quantize", (k, "q4_1"), {}),
        "dequantize": ("dequantize", (blocks, "q8_0", torch.float16), {}),
        "merge": ("merge", (k, k[..., 0].float()), {}),
    }


CASES = list(calls("cpu"))


def fresh(device, case):
    torch.manual_seed(1)
    return calls(device)[case]


def outcome(function, values, arguments):
    """The results, and the arguments that may have been written."""
    return function(*values, **arguments), values, arguments.get("final_state"), arguments.get("q")


def assert_same(actual, expected):
    leaves = (torch.utils._pytree.tree_leaves(each) for each in (actual, expected))
    for a, b in zip(*leaves, strict=True):
        assert torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, values, arguments=None):
        if op.namespace == "fatattn":
            self.call = op, values, arguments
        return op(*values, **arguments or {})


@pytest.mark.parametrize("case", CASES)
def test_opcheck(device, case):
    name, values, arguments = fresh(device, case)
    with Recorder() as recorder:
        getattr(ours, name)(*values, **arguments)
    assert set(torch.library.opcheck(*recorder.call).values()) == {"SUCCESS"}
    # PyTorch 2.11 fails on a call that leaves out a written argument.
    assert not any(x.is_write and x.has_default_value() for x in recorder.call[0]._schema.arguments)


@pytest.mark.parametrize("case", CASES)
def test_it_compiles_to_one_graph(device, case):
    name, *inputs = fresh(device, case)
    expected = outcome(getattr(fatattn, name), *inputs)
    assert_same(outcome(getattr(ours, name), *fresh(device, case)[1:]), expected)
    torch.compiler.reset()
    compiled = torch.compile(getattr(ours, name), fullgraph=True, backend="aot_eager")
    assert_same(outcome(compiled, *fresh(device, case)[1:]), expected)


def test_inductor_compiles_a_decode_step_once_for_all_lengths(device):
    def step(q, k, v, k_cache, v_cache, slots):
        ours.append_kv(k, v, k_cache, v_cache, slots)
        options = fatattn.Options(strict=True, splits=2)
        return 2 * ours.attention(2 * q, k_cache, v_cache, causal=True, options=options)

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for keys, stance in [(33, "default"), (70, "fail_on_recompile")]:
        q, (k, v) = randn(device, 1, 1, 4, 64), (randn(device, 1, 2, 64) for _ in "kv")
        caches = [randn(device, 1, keys, 2, 64) for _ in "kv"]
        with torch.compiler.set_stance(stance):
            out = compiled(q, k, v, *caches, ints(device, [keys - 1]))
        assert torch.equal(caches[0][:, -1], k) and torch.equal(caches[1][:, -1], v)
        assert_attention(out / 2, 2 * q, *caches)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("case", CASES)
def test_the_operators_replay_in_a_graph(device, case):
    name, *inputs = fresh(device, case)
    expected = outcome(getattr(fatattn, name), *inputs)
    _, values, arguments = fresh(device, case)
    first = values[0].clone()
    values[0].zero_()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), Recorder():
        actual = outcome(getattr(ours, name), values, arguments)
    values[0].copy_(first)
    graph.replay()
    assert_same(actual, expected)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_forward_takes_inputs_that_need_gradients_and_backward_refuses(device, is_compiled):
    q, k = randn(device, 1, 9, 2, 64).requires_grad_(), randn(device, 1, 9, 2, 64)
    attend = ours.attention
    if is_compiled:
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    out = attend(q, k, k)
    assert_attention(out, q, k, k)
    with pytest.raises(RuntimeError, match="forward only"):
        out.sum().backward()
    with pytest.raises(TypeError, match="workspace cannot"):
        ours.attention(q, k, k, workspace=k)


def test_meta_tensors_get_shapes():
    q = torch.empty(2, 3, 4, 64, device="meta")
    assert ours.attention(q, q, q[..., :8], return_lse=True)[0].shape == (2, 3, 4, 8)
    assert ours.quantize(q, "fp8_e5m2").dtype == torch.float8_e5m2


def assert_like_pytorch(device, shapes, mask=None, function=None, **arguments):
    inputs = [randn(device, *shape, dtype=torch.float16) for shape in shapes]
    out = (function or ours.scaled_dot_product_attention)(*inputs, mask, **arguments)
    if mask is not None:
        mask = mask.cpu().double() if mask.is_floating_point() else mask.cpu()
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(x.cpu().double() for x in inputs), mask, **arguments
    )
    assert out.is_contiguous() and out.dtype == torch.float16
    torch.testing.assert_close(out.cpu().double(), exact, atol=4e-3, rtol=0)


@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (1, 9), (40, 150), (150, 40)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_sdpa_is_causal_from_the_top_left(device, kernels, queries, keys, is_causal):
    shapes = (2, 6, queries, 64), (2, 2, keys, 64), (2, 2, keys, 32)
    assert_like_pytorch(device, shapes, is_causal=is_causal, enable_gqa=True, scale=0.2)
    assert_tuned(kernels, device)


@pytest.mark.parametrize(
    ("q_axes", "kv_axes"),
    [((), ()), ((3,), (3,)), ((2, 3), (1, 1)), ((2, 1), (2, 3)), ((2, 2, 3), (2, 3)), ((2, 3), ())],
)
def test_sdpa_broadcasts_leading_axes_and_masks(device, q_axes, kv_axes):
    shapes = (*q_axes, 20, 16), (*kv_axes, 33, 16), (*kv_axes, 33, 16)
    kept = torch.rand(20, 33, device=device) < 0.7
    kept[4] = False
    for mask in (None, kept, randn(device, *q_axes, 1, 33, dtype=torch.float16)):
        assert_like_pytorch(device, shapes, mask)


def test_sdpa_compiles_and_takes_a_causal_bias_and_autocast(device):
    from torch.nn.attention.bias import causal_lower_right

    sdpa = ours.scaled_dot_product_attention
    compiled = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
    shapes = (2, 2, 20, 16), (2, 2, 30, 16), (2, 2, 30, 16)
    assert_like_pytorch(device, shapes, function=compiled, is_causal=True)
    q, k, v = (randn(device, *shape, dtype=torch.float32) for shape in shapes)
    with torch.autocast(device, torch.bfloat16):
        out = sdpa(q, k, v, causal_lower_right(20, 30))
    assert_attention(
        out.transpose(1, 2), *(x.bfloat16().transpose(1, 2) for x in (q, k, v)), causal=True
    )


def test_sdpa_names_what_it_refuses():
    q, k = torch.ones(1, 4, 3, 8), torch.ones(1, 2, 3, 8)
    with pytest.raises(fatattn.UnsupportedError, match="dropout_p"):
        ours.scaled_dot_product_attention(q, q, q, dropout_p=0.1)
    with pytest.raises(ValueError, match="enable_gqa"):
        ours.scaled_dot_product_attention(q, k, k)
