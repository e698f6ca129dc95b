"""kda's step kernels, and the state after each draft token."""

import numpy as np
import pytest

import fatattn
from harness import BF16, ints, kda_problem, poison, randn, same_bits

COUNTS = [4, 1, 0, 3, 4, 2]
SLOTS = [
    [0, 1, 2, 3],
    [7, 6, 5, 4],
    [8, 9, 10, 11],
    [12, -1, 13, 14],
    [15, -1, 16, -1],
    [17, 18, -1, -1],
]


@pytest.fixture
def backend(general_backend):
    return general_backend


def drafts(rng, state_type=np.float32, **settings):
    arguments = kda_problem(rng, COUNTS, shift=-2, **settings)
    pool = randn(rng, 20, *arguments["initial_state"].shape[1:], dtype=state_type)
    lists = {"state_indices": ints(SLOTS), "accepted": ints([3, 99, 2, 2, 0, -5])}
    return arguments | lists | {"initial_state": pool, "final_state": pool}


@pytest.mark.parametrize("state_type", [np.float32, BF16])
@pytest.mark.parametrize("is_scalar", [False, True])
@pytest.mark.parametrize(("dim", "value_dim"), [(128, 128), (96, 40), (256, 72), (132, 8), (13, 7)])
def test_each_token_leaves_its_state(backend, rng, dim, value_dim, is_scalar, state_type):
    shape = {"dim": dim, "value_dim": value_dim, "is_scalar": is_scalar, "key_heads": 1}
    arguments = drafts(rng, state_type, **shape)
    out, pool = backend.check_kda(arguments)
    # Of no token, of padding, and of no sequence.
    untouched = [4, 5, 6, 8, 9, 10, 11, 12, 13, 14, 19]
    assert same_bits(pool[untouched], arguments["final_state"][untouched])
    assert not out[0, 5:8].any()


@pytest.mark.parametrize("gate_type", [BF16, np.float16, np.float32])
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize("gate", ["bounded", "softplus", "given"])
def test_every_gate_and_type(backend, rng, gate, dtype, gate_type):
    backend.check_kda(drafts(rng, gate=gate, dtype=dtype, gate_type=gate_type))


@pytest.mark.parametrize("shift", [-14, -3, 30])
def test_a_long_run_of_steps_keeps_the_slowest_and_strongest_decay(backend, rng, shift):
    arguments = kda_problem(rng, [1000], gate="softplus", shift=shift, dtype=np.float32)
    arguments["beta"] -= 6
    backend.check_kda(arguments | {"max_seqlen": 1})


def test_dense_drafts_start_from_the_first_slot_and_read_no_other(backend, rng):
    arguments, pool = kda_problem(rng, 3, batch=2), randn(rng, 8, 2, 128, 128, dtype=np.float32)
    slots = np.asfortranarray(rng.permutation(8).reshape(2, 4))
    arguments |= {"initial_state": pool, "final_state": pool, "state_indices": slots}
    out, _ = backend.check_kda(arguments)
    for slot in slots[:, 1:].flat:
        poison(pool[slot])
    assert same_bits(backend.call(fatattn.kda, **arguments | {"final_state": pool.copy()})[0], out)


def test_drafts_have_the_bits_of_single_steps(backend, rng):
    arguments = kda_problem(rng, 6, shift=-2)
    pool = np.repeat(arguments["initial_state"], 6, 0)
    lists = {"initial_state": pool, "final_state": pool, "state_indices": ints([range(6)])}
    out, states = backend.check_kda(arguments | lists)
    for token in range(6):
        own = {name: arguments[name][:, token : token + 1] for name in ("q", "k", "v", "g", "beta")}
        single, arguments["initial_state"] = backend.call(fatattn.kda, **arguments | own)
        assert same_bits(single[:, 0], out[:, token])
        assert same_bits(arguments["initial_state"][0], states[token])


def test_drafts_are_no_fallback(rng, info):
    if not info["groups"]["kda_simt"]["images"]:
        pytest.skip("this build has no kda kernels")
    arch = info["groups"]["kda_simt"]["images"][0].split("_")[1]
    for options in {}, {"batch_invariant": True}:
        strict = fatattn.Options(strict=True, **options)
        decision = fatattn.explain("kda", **drafts(rng), arch=arch, options=strict)
        assert decision.kernel == "kda_simt_step_k128_drafts" and "a state for each token" in str(
            decision
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state_indices": ints(range(6))}, r"accepted needs state_indices of \[N, T\]"),
        ({"state_indices": ints(SLOTS)[:, :3]}, "sequence 0 has 4 tokens, but there is room for"),
        ({"state_indices": ints(SLOTS) % 18}, "holds 0 twice"),
        ({"state_indices": ints(SLOTS) + 2}, r"state_indices\[5, 1\] is 20"),
        ({"state_indices": np.zeros((6, 1025), int)}, "the limit is 1024"),
        ({"accepted": ints([1])}, "one per sequence"),
        ({"accepted": np.ones(6, "f4")}, "must be int32 or int64"),
    ],
)
def test_it_names_what_is_wrong(rng, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fatattn.kda(**drafts(rng) | changes)
