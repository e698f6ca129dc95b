"""kda's quicker course for heads that forget, and the survey that decides on it."""

import re
from functools import partial

import numpy as np
import pytest

import fatattn
from conftest import kda_backend_of
from fatattn._accuracy import KDA_BOUND, rms_error
from fatattn._cuda import DeviceArray, Graph, Stream
from harness import BF16, bf16_arch, ints, kda_problem, randn, same_bits


@pytest.fixture(params=[pytest.param("mma", marks=pytest.mark.gpu)])
def backend(request):
    return kda_backend_of(request.param)


def surveyed_segment(backend, arguments):
    """The segments' length if heads forget."""
    placed = {name: backend.place(value) for name, value in arguments.items()}
    found = re.search(r"or into segments of (\d+)", str(fatattn.explain("kda", **placed)))
    assert found, "this call is not surveyed"
    return int(found[1])


def check_each_head(backend, arguments):
    results = backend.call(fatattn.kda, **arguments)
    for result, exact, axis in zip(
        results, fatattn.reference.kda(**arguments), (2, 1), strict=True
    ):
        for head in range(result.shape[axis]):
            assert rms_error(result.take(head, axis), exact.take(head, axis)) < KDA_BOUND


@pytest.mark.parametrize("gate_type", [BF16, np.float32])
@pytest.mark.parametrize("gate", ["bounded", "softplus", "given"])
@pytest.mark.parametrize("slow", ["nothing", "a head", "a channel", "a stretch"])
def test_whatever_remembers_stays_right(backend, rng, slow, gate, gate_type):
    arguments = kda_problem(rng, [4500, 700], heads=4, dim=72, gate=gate)
    is_slow = np.zeros(arguments["g"].shape, bool)
    places = {"a head": np.s_[:, :, 1], "a channel": np.s_[:, :, 3, 70]}
    is_slow[(places | {"nothing": np.s_[:0], "a stretch": np.s_[:, 900:1800, 2]})[slow]] = True
    gates = (-1e-5, -0.5) if gate == "given" else (-14, 4)
    arguments["g"] = np.where(is_slow, *gates).astype(gate_type)
    arguments["beta"] -= 5
    surveyed_segment(backend, arguments)
    check_each_head(backend, arguments)


@pytest.mark.parametrize("state_type", [np.float32, BF16])
@pytest.mark.parametrize(("dim", "value_dim"), [(128, 128), (40, 200)])
def test_a_pool_is_updated_in_place(backend, rng, dim, value_dim, state_type):
    arguments = kda_problem(rng, [3000, 0, 1200, 2000, 5], 4, dim, shift=3, value_dim=value_dim)
    arguments["g"][:, [0, 1, 2, 3000, 3001]] = -30  # so that the initial state shows
    pool = randn(rng, 7, 4, value_dim, dim, dtype=state_type)
    arguments |= {"state_indices": ints([3, 1, 6, -1, 0]), "max_seqlen": 3000}
    arguments |= {"initial_state": pool, "final_state": pool}
    surveyed_segment(backend, arguments)
    _, after = backend.check_kda(arguments)
    assert same_bits(after[[1, 2, 4, 5]], pool[[1, 2, 4, 5]])


def test_a_large_value_before_a_cut_is_not_lost(backend, rng):
    arguments = kda_problem(rng, 4096, heads=4, gate="given") | {"initial_state": None}
    arguments["g"][...] = -0.4
    cut = surveyed_segment(backend, arguments)
    arguments["v"][:, cut - 25] *= 65536
    out, exact = backend.call(fatattn.kda, **arguments)[0], fatattn.reference.kda(**arguments)[0]
    assert rms_error(out[:, cut : cut + 4], exact[:, cut : cut + 4]) < 2 * KDA_BOUND


def test_strong_writes_that_undo_the_decay_are_not_forgotten(backend):
    """Each token halves the state, and its write then multiplies it by -2."""
    key = np.zeros((1, 2560, 1, 64), BF16)
    key[..., 5] = 1
    arguments = {"q": key, "k": key, "v": 0 * key, "initial_state": np.ones((1, 1, 64, 64), "f4")}
    arguments["g"] = np.full(key.shape, -np.log(2), np.float32)
    arguments["beta"] = np.full(key.shape[:3], 3, np.float32)
    surveyed_segment(backend, arguments)
    assert (backend.call(fatattn.kda, **arguments)[1][..., 5] > 1e-4).all()


@pytest.mark.parametrize("option", [{"batch_invariant": True}, {"splits": 4}])
def test_no_survey_where_the_caller_fixed_the_cuts(rng, option):
    explain = partial(fatattn.explain, "kda", **kda_problem(rng, 4096), arch=bf16_arch())
    assert "if every head forgets" in str(explain())
    assert "forgets" not in str(explain(options=fatattn.Options(**option)))


@pytest.mark.timing
def test_heads_that_forget_take_less_time(backend, rng):
    stream, times = Stream(), []
    for shift in 0, -9:
        arguments = kda_problem(rng, 8192, heads=12, shift=shift + 1)
        arguments |= {"out": arguments["v"], "final_state": arguments["initial_state"]}
        placed = {name: backend.place(value) for name, value in arguments.items()}
        placed["workspace"] = DeviceArray.empty(
            [fatattn.explain("kda", **placed).workspace_bytes], np.uint8
        )
        graph = Graph(stream, partial(fatattn.kda, **placed, stream=stream))
        times.append(min(stream.laps([graph.replay] * 5)))
    assert times[0] < 0.6 * times[1]
