"""Random problems over every operation, option, format and tier; and a long life in a graph."""

import ctypes
import json
import warnings

import numpy as np
import psutil
import pytest

import fatattn
from fatattn import _cuda
from fatattn._accuracy import KDA_BOUND, rms_error
from fatattn._bench import tuning_file
from fatattn._cuda import DeviceArray, Graph, Stream
from fatattn.reference._latent import _mla_as_attention
from harness import Backend, assert_matches, ints, kda_problem, offsets, randn, same_bits
from random_latent_problems import LATENT_OPERATIONS
from random_problems import OPERATIONS, Dice

PROBLEMS_IN_A_TEST = 20


def random_options(dice):
    choices = {
        "tier": ["simt", "mma", "mma", "wgmma"],
        "as_arch": ["sm_75", "sm_80", "sm_86"],
        "splits": [1, 2, 5, 33],
        "batch_invariant": [True],
        "validate": [True],
    }
    return {name: dice.pick(*values) for name, values in choices.items() if dice.one_in(4)}


def random_tuning(dice, device, shape):
    choices = {
        "tier": ["mma", "wgmma"],
        "crossover_rows": [1, 1000],
        "tile_rows": [4, 8, 16, 32, 64, 128, 192],
        "blocks": range(1, 6),
        "warps": range(1, 18),
        "stages": range(1, 13),
        "splits": [1, 2, 3, 7, 20, 1000],
    }
    choice = {name: dice.pick(*values) for name, values in choices.items() if dice.one_in(2)}
    return tuning_file.document(device, [{"shape": {"capacity": 0} | shape, "choice": choice}])


def run_problem(seed, backend, device=None, folder=None):
    dice = Dice(seed)
    check = dice.pick(*OPERATIONS, *LATENT_OPERATIONS)(dice, backend)
    options = random_options(dice) if device else {}
    try:
        with fatattn.call_log() as log:
            check(options)
    except (fatattn.UnsupportedError, ValueError) as error:
        if "forced tier" not in str(error) and "lesser card" not in str(error):
            raise
        return check(options | {"tier": "auto", "as_arch": "auto"})
    row = log.rows[0]
    is_tunable = (
        row["operation"] in ("attention", "mla", "kda") and "mla_gather" not in row["kernel"]
    )
    if device and not options and is_tunable:
        path = folder / f"{seed}.json"
        path.write_text(
            json.dumps(random_tuning(dice, device, row["shape"] | {"operation": row["operation"]}))
        )
        with tuning_file.using(path):
            check(options)


def failures_among(first, *arguments):
    failures = []
    for seed in range(first, first + PROBLEMS_IN_A_TEST):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", fatattn.FallbackWarning)
                run_problem(seed, *arguments)
        except AssertionError as error:
            failures.append(f"seed {seed}: {' '.join(str(error).split())[:300]}")
    return failures


@pytest.mark.parametrize("first", range(0, 200, PROBLEMS_IN_A_TEST))
def test_random_calls_on_the_cpu(first):
    assert not failures_among(first, Backend("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(0, 5000, PROBLEMS_IN_A_TEST))
def test_random_calls_on_a_gpu(info, tmp_path, first):
    failures = failures_among(first, Backend("auto"), info["devices"][0], tmp_path)
    assert not failures, "\n".join(failures)


def free_gpu_bytes():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _cuda.driver("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value


@pytest.mark.gpu
@pytest.mark.timing  # the count of free memory is the whole card's
def test_a_hundred_thousand_replays_with_changing_lengths(rng):
    backend, batch, cases, most_keys = Backend("auto"), 6, 7, 2048
    key_counts = (most_keys ** rng.random((cases, batch))).astype(np.int32) - 1
    query_counts = rng.multinomial(100, [0.01, 0.01, 0.03, 0.1, 0.25, 0.6], cases)
    indices = [
        ints([*keys, *offsets(rng.permutation(queries))])
        for keys, queries in zip(key_counts, query_counts, strict=True)
    ]
    sources = [DeviceArray.from_numpy(each) for each in indices]
    current = DeviceArray.from_numpy(indices[0])
    kv_lens = DeviceArray((batch,), current.dtype, (4,), 0, current.memory)
    cu_seqlens = DeviceArray((batch + 1,), current.dtype, (4,), 0, current.memory, 4 * batch)

    cache, latent = randn(rng, 300, 16, 2, 128), randn(rng, 300, 16, 576)
    paging = {
        "page_table": rng.integers(0, 300, (batch, most_keys // 16), np.int32),
        "kv_lens": kv_lens,
    }
    blocks = fatattn.quantize(cache, "q4_0")
    calls = [
        (
            "attention",
            {
                "q": randn(rng, batch, 1, 8, 128),
                "k": blocks,
                "v": cache,
                "k_format": "q4_0",
                **paging,
            },
        ),
        (
            "attention",
            {
                "q": randn(rng, 100, 8, 128),
                "k": cache,
                "v": cache,
                "causal": True,
                "cu_seqlens_q": cu_seqlens,
                **paging,
            },
        ),
        *(
            (
                "mla",
                {"q": randn(rng, batch, 1, heads, 576), "cache": latent, "scale": 0.07, **paging},
            )
            for heads in (16, 128)
        ),
        ("kda", kda_problem(rng, [100] + [0] * (batch - 1), shift=-4) | {"cu_seqlens": cu_seqlens}),
    ]
    stream, workspace = Stream(), DeviceArray.empty([1 << 27], np.uint8)
    placed = [{name: backend.place(value) for name, value in call.items()} for _, call in calls]
    for (name, call), arguments in zip(calls, placed, strict=True):
        shape = (*call["q"].shape[:-1], 512 if name == "mla" else 128)
        arguments["out"] = backend.poisoned(shape, call["q"].dtype)
    placed[-1]["final_state"] = backend.poisoned(calls[-1][1]["initial_state"].shape, np.float32)
    graph = Graph(
        stream,
        lambda: [
            getattr(fatattn, name)(**arguments, workspace=workspace, stream=stream)
            for (name, _), arguments in zip(calls, placed, strict=True)
        ],
    )

    def replay(case):
        addresses = (ctypes.c_uint64(array.address) for array in (current, sources[case]))
        _cuda.driver(
            "cuMemcpyDtoDAsync_v2", *addresses, ctypes.c_size_t(current.nbytes), stream.handle
        )
        graph.replay()

    def results(case):
        for arguments in placed:
            arguments["out"].set(np.nan)
        replay(case)
        return [arguments["out"].get().copy() for arguments in placed]

    expected = [results(case) for case in range(cases)]
    for outs, lengths in zip(expected, indices, strict=True):
        on_host = {
            "kv_lens": lengths[:batch],
            "cu_seqlens_q": lengths[batch:],
            "cu_seqlens": lengths[batch:],
        }
        for out, (name, call) in zip(outs, calls, strict=True):
            arguments = {key: on_host.get(key, value) for key, value in call.items()}
            if name == "kda":
                assert rms_error(out, fatattn.reference.kda(**arguments)[0]) < KDA_BOUND
            else:
                assert_matches(
                    out, None, **(_mla_as_attention(**arguments) if name == "mla" else arguments)
                )

    memory = []
    for round in range(100):
        for case in rng.integers(0, cases, 999):
            replay(case)
        assert all(map(same_bits, results(round % cases), expected[round % cases]))
        memory.append((free_gpu_bytes(), psutil.Process().memory_info().rss))
    backend.check_guards()
    assert memory[-1][0] >= memory[10][0] and memory[-1][1] <= memory[10][1] + (4 << 20)
