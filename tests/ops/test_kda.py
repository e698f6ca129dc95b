"""The gated delta rule, on every tier."""

from functools import partial

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fatattn
from conftest import kda_backend_of, tiers
from fatattn._accuracy import KDA_BOUND, rms_error
from fatattn._cuda import DeviceArray, Graph, Stream
from harness import BF16, Backend, alike_keys, ints, kda_problem, poison, randn, same_bits

GATES = ["bounded", "softplus", "given"]
PER_TOKEN = ("q", "k", "v", "g", "beta")


@pytest.fixture
def backend(kda_backend):
    return kda_backend


@pytest.fixture(params=tiers("simt", "mma"))
def gpu_backend(request):
    return kda_backend_of(request.param)


@pytest.fixture(params=tiers("cpu", "simt", "mma", "wgmma"))
def any_kernel(request):
    """A back end, and a maker of problems that it takes."""
    return kda_backend_of(request.param), partial(kda_problem, is_scalar=request.param == "wgmma")


def tokens_of(arguments, part):
    return arguments | {name: arguments[name][:, part] for name in PER_TOKEN}


def test_the_reference_on_a_case_worked_by_hand():
    q, k = np.array([[1.0, 1], [2, 0]]), np.array([[1.0, 0], [0.6, 0.8]])
    g, v, beta = np.log([[1, 0.5], [0.5, 1]]), np.array([[4.0], [2]]), np.array([0.5, 1])
    inputs = (x[None, :, None] for x in (q, k, v, g, beta))
    out, state = fatattn.reference.kda(*inputs, scale=1, initial_state=np.array([[[[2.0, 2]]]]))
    # [2, 2] decays to [2, 1] and becomes [3, 1]; that decays to [1.5, 1], which recalls 1.7.
    np.testing.assert_allclose(out.ravel(), [4, 3.36])
    np.testing.assert_allclose(state.ravel(), [1.68, 1.24])


@pytest.mark.parametrize("shift", [0, -9], ids=["fast", "slow"])
@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("gate", GATES)
def test_gates_types_and_head_sizes(backend, rng, gate, dim, dtype, shift):
    backend.check_kda(kda_problem(rng, 203, dim=dim, gate=gate, dtype=dtype, shift=shift))


@pytest.mark.parametrize("gate_type", [BF16, np.float32])
@pytest.mark.parametrize("is_scalar", [False, True])
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize(("heads", "dim"), [(32, 64), (4, 184)])
def test_scalar_and_fp32_gates_with_grouped_heads(
    backend, rng, heads, dim, gate, is_scalar, gate_type
):
    shape = {"key_heads": heads // 2, "is_scalar": is_scalar, "gate_type": gate_type, "batch": 2}
    backend.check_kda(kda_problem(rng, 37, heads, dim, gate=gate, shift=-2, **shape))


@pytest.mark.parametrize("lower_bound", [0.0, -1e-4, -0.5, -5.25, -5.3, -40.0])
def test_any_lower_bound(backend, rng, lower_bound):
    backend.check_kda(kda_problem(rng, 70, shift=12) | {"lower_bound": lower_bound})


def test_activated_inputs_with_a_scale_and_no_state(backend, rng):
    arguments = kda_problem(rng, 100, gate="given", shift=-3)
    arguments |= {
        "k": (arguments["k"].astype(np.float32) / 16).astype(BF16),
        "beta": rng.random(arguments["beta"].shape, np.float32),
        "normalize_qk": False,
        "beta_logits": False,
        "initial_state": None,
        "scale": 3.0,
    }
    backend.check_kda(arguments)


@pytest.mark.parametrize("size", [1e-12, 1e12])
@pytest.mark.parametrize("gate", ["bounded", "softplus"])
def test_tiny_and_huge_values_under_the_strongest_decay(backend, rng, gate, size):
    arguments = kda_problem(rng, 50, gate=gate, shift=12)
    for name, factor in {"v": size, "initial_state": size, "q": 300, "k": 300}.items():
        arguments[name] = (arguments[name].astype(np.float32) * factor).astype(
            arguments[name].dtype
        )
    backend.check_kda(arguments)


@pytest.mark.parametrize(
    ("dim", "value_dim"), [(48, 64), (8, 8), (96, 40), (128, 256), (64, 136), (136, 128), (200, 72)]
)
def test_padded_head_sizes_read_nothing_past_their_rows(any_kernel, rng, dim, value_dim):
    backend, problem = any_kernel
    if backend.tier == "wgmma":
        dim = min(max(dim, 72), 120)
    arguments = problem(rng, [150, 7], dim=dim, value_dim=value_dim, shift=-4)
    for name in ("q", "k", "v", "g", "dt_bias", "initial_state"):
        rows = arguments[name]
        wide = np.empty((*rows.shape[:-1], rows.shape[-1] + 16), rows.dtype)
        poison(wide)
        wide[..., :-16] = rows
        arguments[name] = wide[..., :-16]
    backend.check_kda(arguments, splits=1)
    backend.check_kda(arguments, splits=4)


@pytest.mark.parametrize("tokens", [1, 45])
@pytest.mark.parametrize(("dim", "value_dim"), [(1, 1), (13, 7), (100, 130), (200, 3), (256, 256)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_every_size_and_type(general_backend, rng, dtype, dim, value_dim, tokens):
    shape = {"value_dim": value_dim, "batch": 2, "key_heads": 1, "gate_type": BF16}
    general_backend.check_kda(kda_problem(rng, tokens, dim=dim, dtype=dtype, shift=-2, **shape))


def test_channels_with_any_stride(general_backend, rng):
    arguments = kda_problem(rng, 20, dim=64, batch=2)
    expected = general_backend.check_kda(arguments)
    for name in (*PER_TOKEN, "initial_state", "dt_bias"):
        arguments[name] = np.asfortranarray(arguments[name])
    assert all(map(same_bits, general_backend.check_kda(arguments), expected))


def test_slices_of_one_projection_give_the_same_bits(backend, rng):
    arguments = kda_problem(rng, 90, batch=2)
    expected = backend.check_kda(arguments)
    fused = np.concatenate([arguments[name] for name in "qkvg"], axis=2)
    arguments |= dict(zip("qkvg", np.split(fused, 4, axis=2), strict=True))
    arguments["out"] = np.empty((2, 2, 90, 128), BF16).transpose(0, 2, 1, 3)
    assert all(map(same_bits, backend.call(fatattn.kda, **arguments), expected))


@pytest.mark.parametrize("splits", [None, 1])
def test_one_repeated_key(backend, rng, splits):
    tokens, key = 16384, randn(rng, 1, 1, 1, 128)
    arguments = {
        **dict.fromkeys("qk", np.tile(key, (1, tokens, 1, 1))),
        "v": np.tile(randn(rng, 1, 16, 1, 128), (1, tokens // 16, 1, 1)),
        "g": np.full((1, tokens, 1, 128), -12, BF16),
        "beta": np.full((1, tokens, 1), 8, BF16),
        "a_log": np.zeros(1, np.float32),
        "dt_bias": np.zeros((1, 128), np.float32),
    }
    arguments |= {"lower_bound": -5.0, "normalize_qk": True, "beta_logits": True}
    out, _ = backend.check_kda(arguments, splits=splits)
    assert rms_error(out, arguments["v"].astype(np.float64) * 128**-0.5) < 0.01


@pytest.mark.parametrize("shift", [0, -4, -9])
@pytest.mark.parametrize("spread", [1, 0.5])
def test_correlated_keys(backend, rng, spread, shift):
    arguments = kda_problem(rng, 600, shift=shift)
    keys = arguments["k"].astype(np.float32)
    backend.check_kda(arguments | {"k": (keys[:, :1] + spread * keys).astype(BF16)})


@pytest.mark.parametrize("is_scalar", [False, True])
@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize(
    ("tokens", "distinct", "noise", "rate"),
    [
        (64, 1, 0, 0.002),
        (32768, 1, 0, 0.002),
        (32768, 1, 0.03, 0),
        (8192, 40, 0, 1e-4),
        (1000, 1, 0, 0.2),
        (1003, 1, 0.01, 0.9),
        (3000, 3, 0.2, 0.01),
    ],
)
def test_keys_that_are_alike_under_slow_decay(
    backend, rng, tokens, distinct, noise, rate, dtype, is_scalar
):
    tokens = tokens if backend.tier == "mma" else min(tokens, 1000)
    arguments = alike_keys(rng, tokens, dtype, distinct, noise, rate, is_scalar)
    exact = fatattn.reference.kda(**arguments)
    for splits in (None, 1):
        results = backend.call(fatattn.kda, **arguments, options={"splits": splits})
        assert max(map(rms_error, results, exact)) < KDA_BOUND


@pytest.mark.parametrize("beta", [-4, 0, 8])
@pytest.mark.parametrize(("gate", "dim"), [("bounded", 128), ("softplus", 128), ("softplus", 256)])
def test_one_key_under_raw_gates_of_which_few_are_slow(backend, rng, gate, dim, beta):
    arguments = kda_problem(rng, 2000, dim=dim, gate=gate, shift=2) | {"initial_state": None}
    arguments["k"][:] = arguments["k"][:, :1]
    arguments["dt_bias"][0] -= 11
    arguments["dt_bias"][1, -58:-48] -= 11
    arguments["beta"] += beta
    backend.check_kda(arguments)


@pytest.mark.parametrize("decays", [[-5], [-20], [-80], [0, -20], [-np.inf], [0]], ids=str)
def test_strong_decay(backend, rng, decays):
    arguments = kda_problem(rng, 298, heads=4, gate="given")
    arguments["g"][...] = np.resize(decays, 128)
    backend.check_kda(arguments)


def test_a_strong_gate_forgets_everything_before_it(backend, rng):
    arguments = kda_problem(rng, 64, gate="given", shift=-9)
    arguments["g"][:, 41] = -1e4
    arguments["v"][:, :41] *= 1024
    _, state = backend.check_kda(arguments)
    fresh = tokens_of(arguments, slice(41, None)) | {"initial_state": None}
    assert rms_error(state, fatattn.reference.kda(**fresh)[1]) < 0.05


@pytest.mark.parametrize("shift", [0, -9], ids=["fast", "slow"])
def test_a_sequence_can_be_cut_anywhere(backend, rng, shift):
    arguments = kda_problem(rng, 700, shift=shift)
    exact_out, exact_state = fatattn.reference.kda(**arguments)
    outs, cuts = [], [0, 1, 2, 17, 32, 33, 250, 699, 700]
    for part in map(slice, cuts, cuts[1:]):
        out, arguments["initial_state"] = backend.call(fatattn.kda, **tokens_of(arguments, part))
        outs.append(out)
    assert rms_error(np.concatenate(outs, axis=1), exact_out) < KDA_BOUND
    assert rms_error(arguments["initial_state"], exact_state) < KDA_BOUND


@pytest.mark.parametrize("splits", [None, 2, 3, 40])
@pytest.mark.parametrize("gate", ["bounded", "softplus"])
def test_segments_are_exact_when_nothing_is_forgotten(gpu_backend, rng, gate, splits):
    """Writes are weak as well, so the initial state reaches the end. The update is in place."""
    arguments = kda_problem(rng, [2500, 0, 33, 1280, 1], gate=gate, shift=-12)
    arguments["beta"] -= 5
    exact_out, exact_state = fatattn.reference.kda(**arguments)
    assert np.vdot(exact_state[0], arguments["initial_state"][0]) > 0.3 * exact_state[0].size
    state = arguments["initial_state"] = gpu_backend.place(arguments["initial_state"])
    out, final = gpu_backend.call(
        fatattn.kda, **arguments, final_state=state, max_seqlen=2500, options={"splits": splits}
    )
    assert max(rms_error(out, exact_out), rms_error(final, exact_state)) < KDA_BOUND


def test_empty_sequences_keep_their_state(backend, rng):
    arguments = kda_problem(rng, [0, 17, 0, 33])
    _, state = backend.check_kda(arguments)
    assert same_bits(state[::2], arguments["initial_state"][::2])
    for empty in (kda_problem(rng, 0, batch=3), kda_problem(rng, 5, batch=0)):
        assert same_bits(backend.check_kda(empty)[1], empty["initial_state"])


@pytest.mark.parametrize("state_type", [np.float32, BF16])
@pytest.mark.parametrize("tokens", [1, 100])
def test_a_pool_changes_only_in_the_slots_in_use(backend, rng, tokens, state_type):
    memory = randn(rng, 16, 3, 128, 128, dtype=state_type)
    before, indices = memory.copy(), ints([3, -1, 0, -1])
    arguments = kda_problem(rng, tokens, batch=4) | {"state_indices": indices}
    arguments["initial_state"] = arguments["final_state"] = memory[:, :2]
    exact_out, exact_pool = fatattn.reference.kda(**arguments)
    arguments["initial_state"] = arguments["final_state"] = backend.place(memory[:, :2])
    out, pool = backend.call(fatattn.kda, **arguments, options={"splits": 3})
    assert not out[1::2].astype(np.float32).any() and rms_error(out, exact_out) < KDA_BOUND
    assert rms_error(pool[[3, 0]], exact_pool[[3, 0]]) < KDA_BOUND
    before[[3, 0], :2] = pool[[3, 0]]
    assert same_bits(memory, before)


def test_a_neighbour_full_of_nan_changes_nothing(any_kernel, rng):
    backend, problem = any_kernel
    arguments = problem(rng, [21, 30, 45])
    out, state = backend.check_kda(arguments)
    for name in PER_TOKEN:
        arguments[name][:, 21:51] = np.nan
    dirty_out, dirty_state = backend.call(fatattn.kda, **arguments)
    assert same_bits(dirty_state[::2], state[::2])
    assert same_bits(*(np.delete(x, slice(21, 51), axis=1) for x in (dirty_out, out)))


@pytest.mark.parametrize("tokens", [1, 1500])
def test_batch_invariance(backend, rng, tokens):
    if backend.tier == "mma":
        backend = Backend("auto")
    batch = kda_problem(rng, [tokens, *map(int, rng.integers(1, 60, 70))])
    alone = tokens_of(batch, slice(tokens)) | {"initial_state": batch["initial_state"][:1]}
    (out, state), (batch_out, batch_states) = (
        backend.call(fatattn.kda, **arguments, options={"batch_invariant": True})
        for arguments in (alone | {"cu_seqlens": None}, batch)
    )
    assert same_bits(out, batch_out[:, :tokens]) and same_bits(state, batch_states[:1])


@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    lengths=st.lists(st.integers(0, 200), min_size=1, max_size=40).filter(any),
    sizes=st.tuples(st.integers(4, 16), st.integers(4, 20)),
    gate=st.sampled_from(GATES),
    is_scalar=st.booleans(),
    splits=st.sampled_from([None, 1, 5]),
    seed=st.integers(0, 99),
)
def test_random_problems(backend, lengths, sizes, gate, is_scalar, splits, seed):
    rng = np.random.default_rng(seed)
    shape = {"dim": 8 * sizes[0], "value_dim": 8 * sizes[1], "is_scalar": is_scalar}
    arguments = kda_problem(rng, lengths, gate=gate, shift=-(seed % 9), key_heads=1, **shape)
    arguments["cu_seqlens"] = arguments["cu_seqlens"].astype(np.int64 if seed % 2 else np.int32)
    backend.check_kda(arguments | {"max_seqlen": max(lengths)}, splits=splits)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [2, 50, 100])
@pytest.mark.parametrize("as_arch", [None, "sm_86", "sm_80", "sm_75"])
def test_each_way_to_fill_a_card_or_a_lesser_one(rng, info, as_arch, heads):
    has_mma = as_arch != "sm_75" and "kda_mma" in info["devices"][0]["images"]
    backend = Backend("mma" if has_mma else "simt")
    for dim, gate in [(128, "bounded"), (128, "softplus"), (64, "bounded"), (160, "softplus")]:
        arguments = kda_problem(rng, 2000 if heads == 2 else 210, heads, dim, gate, shift=-5)
        backend.check_kda(arguments, as_arch=as_arch)


@pytest.mark.gpu
@pytest.mark.parametrize("longest", [1, 900])
def test_a_graph_replays_with_other_lengths_and_slots(gpu_backend, rng, longest):
    arguments = kda_problem(rng, [longest] * 3, shift=-6) | {"max_seqlen": longest}
    pool = randn(rng, 5, 2, 128, 128, dtype=np.float32)
    arguments |= {"state_indices": ints([0, 1, 2]), "initial_state": pool, "final_state": pool}
    placed = {name: gpu_backend.place(value) for name, value in arguments.items()}
    placed |= {"final_state": placed["initial_state"], "options": gpu_backend.options()}
    placed["out"] = gpu_backend.place(np.empty_like(arguments["v"]))
    workspace = DeviceArray.empty([fatattn.explain("kda", **placed).workspace_bytes + 16], np.uint8)
    stream = Stream()
    graph = Graph(stream, lambda: fatattn.kda(**placed, workspace=workspace, stream=stream))
    for lengths, slots in [([1, 1, 1], [4, -1, 0]), ([0, longest, longest // 3], [1, 4, 2])] * 2:
        placed["cu_seqlens"].set(np.cumsum([0, *lengths]))
        placed["state_indices"].set(slots)
        placed["out"].set(0)
        workspace.write(rng.integers(0, 256, 4099, np.uint8))
        exact_out, exact_pool = fatattn.reference.kda(**arguments)
        graph.replay()
        assert rms_error(placed["out"].get(), exact_out) < KDA_BOUND
        assert rms_error(placed["final_state"].get(), exact_pool) < KDA_BOUND


@pytest.mark.parametrize(
    ("changes", "exception", "message"),
    [
        ({"a_log": None}, ValueError, "lower_bound is given without a_log"),
        ({"a_log": None, "lower_bound": None}, ValueError, "dt_bias is given without a_log"),
        ({"lower_bound": 5.0}, ValueError, "a log-decay cannot be positive"),
        ({"lower_bound": np.nan}, ValueError, "lower_bound is nan"),
        ({"dt_bias": np.zeros(2, "f4")}, ValueError, r"dt_bias has shape \[2\]"),
        ({"a_log": np.zeros(3, "f4")}, ValueError, r"a_log has shape \[3\]"),
        ({"g": np.zeros((2, 9, 2, 32), BF16)}, ValueError, "g has shape"),
        ({"beta": np.zeros((2, 9), BF16)}, ValueError, "beta has shape"),
        ({"k": np.zeros((2, 9, 2, 64), "f2")}, TypeError, "k is fp16; it must be bf16"),
        ({"v": np.zeros((2, 9, 3, 64), BF16)}, ValueError, "not a positive multiple of q's"),
        ({"v": np.zeros((2, 9, 2, 264), BF16)}, ValueError, "head size of 264.*256"),
        ({"cu_seqlens": ints([0, 4, 9])}, ValueError, r"it must be \[1, T, H, K\]"),
        ({"initial_state": np.zeros((2, 2, 64, 64), "f2")}, TypeError, "must be fp32 or bf16"),
        ({"state_indices": ints([0, 1]), "final_state": None}, ValueError, "needs final_state"),
        ({"state_indices": ints(0)}, ValueError, r"state_indices has shape \[\], with too few"),
        ({"state_indices": ints([1, 1])}, ValueError, "state_indices"),
        ({"state_indices": ints([0, 2])}, ValueError, r"state_indices\[1\] is 2"),
    ],
)
def test_a_refused_call_names_the_cause_and_leaves_the_state(
    backend, rng, changes, exception, message
):
    arguments = kda_problem(rng, 9, dim=64, batch=2)
    before, state = arguments["initial_state"].copy(), backend.place(arguments["initial_state"])
    arguments |= {"initial_state": state, "final_state": state, **changes}
    with pytest.raises(exception, match=message):
        backend.call(fatattn.kda, **arguments, options={"validate": True})
    assert same_bits(state.get(), before)
