"""The delta rule with one gate for each head, which Hopper has a kernel of its own for."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fatattn
from conftest import kda_backend_of, tiers
from fatattn._accuracy import KDA_BOUND, rms_error
from harness import BF16, alike_keys, ints, kda_problem, randn, same_bits

PER_TOKEN = ("q", "k", "v", "g", "beta")


@pytest.fixture(params=tiers("cpu", "simt", "mma", "wgmma"))
def backend(request):
    return kda_backend_of(request.param)


def problem(rng, tokens, **settings):
    return kda_problem(rng, tokens, **{"gate": "softplus", "is_scalar": True} | settings)


@pytest.mark.parametrize("shift", [3, -2, -9])
@pytest.mark.parametrize("gate_type", [BF16, np.float32])
@pytest.mark.parametrize("gate", ["bounded", "softplus", "given"])
def test_gates_with_grouped_heads(backend, rng, gate, gate_type, shift):
    shape = {"heads": 4, "key_heads": 2, "batch": 2, "gate_type": gate_type}
    backend.check_kda(problem(rng, 301, gate=gate, shift=shift, **shape))


@pytest.mark.parametrize("heads", [1, 40, 140])
def test_each_way_to_fill_a_card(backend, rng, heads):
    backend.check_kda(problem(rng, 3000 if heads == 1 else 250, heads=heads, shift=-4))


def test_activated_inputs_with_a_scale_and_no_state(backend, rng):
    arguments = problem(rng, 300, gate="given", shift=-3)
    arguments["k"] = (arguments["k"].astype(np.float32) / 16).astype(BF16)
    arguments["beta"] = rng.random(arguments["beta"].shape, np.float32)
    plain = {"normalize_qk": False, "beta_logits": False, "initial_state": None, "scale": 3.0}
    backend.check_kda(arguments | plain)


@pytest.mark.parametrize("size", [1e-12, 1e12])
@pytest.mark.parametrize("decays", [[-20], [-np.inf], [0], [0, -1e4, -0.01, -0.3, 0]], ids=str)
def test_strong_decay_over_tiny_and_huge_values(backend, rng, decays, size):
    arguments = problem(rng, 298, gate="given")
    arguments["g"][...] = np.resize(decays, 298)[:, None]
    for name, factor in {"v": size, "initial_state": size, "q": 300, "k": 300}.items():
        arguments[name] *= np.array(factor, arguments[name].dtype)
    backend.check_kda(arguments)


@pytest.mark.parametrize("beta", [-3, 0, 8])
@pytest.mark.parametrize(
    ("distinct", "noise", "rate"),
    [(1, 0, 0), (1, 0.03, 0.002), (1, 1, 0), (40, 0, 1e-4), (1, 0.01, 0.9), (3, 0.2, 0.01)],
)
def test_keys_that_are_alike(backend, rng, distinct, noise, rate, beta):
    tokens = 8192 if "mma" in backend.tier else 500
    arguments = alike_keys(rng, tokens, BF16, distinct, noise, rate, is_scalar=True)
    arguments["beta"] += beta
    exact = fatattn.reference.kda(**arguments)
    for splits in (None, 1):
        results = backend.call(fatattn.kda, **arguments, options={"splits": splits})
        assert max(map(rms_error, results, exact)) < KDA_BOUND


@pytest.mark.parametrize("state_type", [np.float32, BF16])
@pytest.mark.parametrize("splits", [None, 2, 40])
def test_segments_update_a_pool_in_place(backend, rng, splits, state_type):
    arguments = problem(rng, [1500, 0, 33, 640, 1, 50], shift=-12)
    arguments["beta"] -= 5
    pool = randn(rng, 8, 2, 128, 128, dtype=state_type)
    arguments |= {"state_indices": ints([3, 1, 7, 0, 4, -1]), "max_seqlen": 1500}
    _, after = backend.check_kda(
        arguments | {"initial_state": pool, "final_state": pool}, splits=splits
    )
    assert same_bits(after[[1, 2, 5, 6]], pool[[1, 2, 5, 6]])


def test_slices_of_one_projection_give_the_same_bits(backend, rng):
    arguments = problem(rng, 90, batch=2)
    expected = backend.check_kda(arguments)
    fused = np.concatenate([arguments[name] for name in "qkv"], axis=2)
    arguments |= dict(zip("qkv", np.split(fused, 3, axis=2), strict=True))
    arguments["out"] = np.empty((2, 2, 90, 128), BF16).transpose(0, 2, 1, 3)
    assert all(map(same_bits, backend.call(fatattn.kda, **arguments), expected))


def test_a_sequence_gives_the_same_bits_in_any_batch(backend, rng):
    batch = problem(rng, [700, *map(int, rng.integers(1, 60, 70))])
    alone = batch | {name: batch[name][:, :700] for name in PER_TOKEN}
    alone |= {"initial_state": batch["initial_state"][:1], "cu_seqlens": None}
    (out, state), (batch_out, batch_states) = (
        backend.call(fatattn.kda, **arguments, options={"batch_invariant": True})
        for arguments in (alone, batch)
    )
    assert same_bits(out, batch_out[:, :700]) and same_bits(state, batch_states[:1])


def test_repeated_rows_go_to_the_kernel_that_can_read_them(rng, info):
    if not info["groups"]["kda_wgmma"]["images"]:
        pytest.skip("this build has no code for Hopper")
    arguments = problem(rng, 50, batch=2)
    assert fatattn.explain("kda", **arguments, arch="sm_90").kernel == "kda_wgmma"
    arguments["q"] = np.broadcast_to(arguments["q"][:1], arguments["q"].shape)
    assert fatattn.explain("kda", **arguments, arch="sm_90").tier == "mma"


@settings(
    max_examples=20,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    lengths=st.lists(st.integers(0, 300), min_size=1, max_size=12).filter(lambda x: max(x) > 1),
    sizes=st.tuples(st.integers(9, 16), st.integers(1, 32)),
    splits=st.sampled_from([None, 1, 5]),
    seed=st.integers(0, 99),
)
def test_random_problems(backend, lengths, sizes, splits, seed):
    shape = {"dim": 8 * sizes[0], "value_dim": 8 * sizes[1], "key_heads": 1}
    arguments = problem(np.random.default_rng(seed), lengths, shift=-(seed % 9), **shape)
    backend.check_kda(arguments | {"max_seqlen": max(lengths)}, splits=splits)
