"""The call log, and NVTX ranges. Nothing in tests/data/call-log-v1.json may ever change."""

import json
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fatattn
from fatattn._bench.logged_shapes import logged_workloads
from fatattn._cuda import DeviceArray, Graph, Stream
from fatattn.cli._shapes import workload_of
from harness import IS_TURING, Backend, ints, kda_problem, offsets, randn, same_bits
from programs import ROOT, compile_c, python, run

SAMPLE = ROOT / "tests/data/call-log-v1.json"
X = np.ones((2, 32), np.float32)
SCRIPT = "import fatattn, numpy; fatattn.quantize(numpy.ones((2, 32), 'f4'), 'q8_0')"


def bytes_of(row):
    return round(row["gb_per_s"] * row["us"] * 1000)


def test_calls_are_tallied_with_the_lengths_that_they_really_had(general_backend, rng):
    q, k = randn(rng, 2, 1, 8, 64), randn(rng, 40, 16, 2, 64)
    table = np.arange(40, dtype=np.int32).reshape(2, 20)
    with fatattn.call_log() as log:
        for lengths in ([300, 20], [9, 151]):
            backwards = ints(lengths, np.int64)[::-1]
            general_backend.attention(q, k, k, page_table=table, kv_lens=backwards, causal=True)
    general_backend.attention(q, k, k, page_table=table)
    (row,) = log.rows
    assert row["kernel"] == general_backend.kernel(q, k, k, page_table=table)
    assert (row["operation"], row["calls"], row["fallback"]) == ("attention", 2, None)
    assert bytes_of(row) == 480 * 2 * 2 * 128 + 2 * 2 * q.nbytes
    name = "fp16" if IS_TURING else "bf16"
    assert f"2 x 1 tokens, 120 keys, heads 8/2, size 64, {name}, pages of 16" in str(log)
    assert row["shape"]["capacity"] == 320 and row["kernel"] in str(log)


def test_every_operation_has_its_row_and_its_bytes(general_backend, rng):
    call = general_backend.call
    x, gated = randn(rng, 6, 2, 64), kda_problem(rng, [5, 0, 9], dim=64)
    q, cache, lses = randn(rng, 5, 4, 576), randn(rng, 2, 50, 576), randn(rng, 6, 2, dtype="f4")
    with fatattn.call_log() as log:
        blocks = call(fatattn.quantize, x, "q4_0")
        values = call(fatattn.dequantize, blocks, "q4_0")
        call(fatattn.append_kv, x, x, x[None].copy(), values[None].copy(), ints(range(6)))
        merged, lse = call(fatattn.merge, x, lses)
        latent = call(fatattn.mla, q, cache, scale=0.1, cu_seqlens_q=offsets([5, 0]))
        results = call(fatattn.kda, **gated)
    inputs = [gated[name] for name in ("q", "k", "v", "g", "beta", "initial_state")]
    expected = {
        "quantize": [x, blocks],
        "dequantize": [blocks, values],
        "append_kv": [x, x, x, values],
        "merge": [x, lses, merged, lse],
        "mla": [q, cache[0], latent],
        "kda": [*inputs, *results],
    }
    assert {row["operation"]: bytes_of(row) for row in log.rows} == {
        name: sum(array.nbytes for array in arrays) for name, arrays in expected.items()
    }
    assert [row["us"] for row in log.rows] == sorted((row["us"] for row in log.rows), reverse=True)


def test_logs_nest_see_all_threads_and_leave_out_what_did_not_run():
    with fatattn.call_log() as outer:
        assert outer.rows == [] and "no calls" in str(outer)
        fatattn.explain("quantize", X, "q8_0")
        with pytest.raises(ValueError):
            fatattn.quantize(X[:, :5], "q8_0")
        fatattn.quantize(X, "q8_0")
        with pytest.raises(KeyError), fatattn.call_log() as inner:
            threads = [
                threading.Thread(target=lambda: [fatattn.quantize(X, "q8_0") for _ in range(50)])
                for _ in range(4)
            ]
            for method in ("start", "join"):
                for thread in threads:
                    getattr(thread, method)()
            raise KeyError
        fatattn.quantize(X, "q8_0")
    assert [log.rows[0]["calls"] for log in (inner, outer)] == [200, 202]


UNTUNABLE = [
    workload_of("deepseek-v3-mla-fp8", heads=2, keys=64, format="fp8_ds_mla"),
    workload_of("deepseek-v3.2-sparse", heads=2, keys=64, top=9),
    workload_of("deepseek-v3.2-indexer", keys=64, top=9),
    workload_of("deepseek-v3.2-append"),
]


def call_on_zeros(workload):
    def make(name, shape, dtype):
        return np.full(shape, workload.keys if name == "kv_lens" else 0, dtype)

    getattr(fatattn, workload.operation)(**workload.arguments(make))


@pytest.mark.parametrize(
    "workload",
    [
        workload_of("llama3-1b", keys=40, capacity=96, format="q8_0", causal=False, value_dim=32),
        workload_of("deepseek-v3-mla", heads=2, batch=3, keys=64, capacity=64),
        workload_of("qwen3-next-gdn", heads=4, queries=9, value_dim=64),
    ],
    ids=lambda workload: workload.operation,
)
def test_a_saved_log_gives_the_shapes_back(tmp_path, workload):
    with fatattn.call_log() as log:
        call_on_zeros(workload)
        fatattn.quantize(X, "q8_0")
        for other in UNTUNABLE:
            call_on_zeros(other)
    assert {"sparse_mla", "select_keys", "append_latent"} < {row["operation"] for row in log.rows}
    log.save(tmp_path / "log.json")
    (found,) = logged_workloads(tmp_path / "log.json")
    assert replace(found, model=workload.model) == workload


def test_a_version_1_log_gives_its_shapes_and_keeps_its_keys():
    stored = [row for row in json.loads(SAMPLE.read_text())["rows"] if "heads" in row["shape"]]
    workloads = logged_workloads(SAMPLE)
    assert len(stored) == len(workloads) == 5
    for row, workload in zip(stored, workloads, strict=True):
        with fatattn.call_log() as log:
            call_on_zeros(workload)
        (again,) = log.rows
        assert again["operation"] == row["operation"] and again.keys() >= row.keys()
        assert again["shape"].items() >= row["shape"].items()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": "another"}, "not a saved call log"),
        ({"version": 2}, "has version 2"),
        ({}, "has no call"),
        ({"rows": [{"operation": "mla", "shape": {"heads": -1}}]}, "in row 1, heads is -1"),
        ({"version": "x" * 900000}, "has version"),
        ({"rows": [{"operation": "mla", "shape": {"heads": [1] * 300000}}]}, "in row 1, heads is"),
    ],
)
@pytest.mark.parametrize("name", ["tune", "bench"])
def test_a_bad_file_of_shapes(command, tmp_path, name, changes, cause):
    (tmp_path / "log.json").write_text(
        json.dumps({"format": "fatattn call log", "version": 1} | changes)
    )
    status, said = command(name, "--shapes", tmp_path / "log.json")
    assert status == 1 and cause in said and "log.json" in said and len(said) < 1000


def test_the_variable_prints_or_saves_at_exit(tmp_path):
    assert python(SCRIPT, FATATTN_CALL_LOG="0").stderr == ""
    forking = f"{SCRIPT}\nimport os\nif os.fork(): os.wait()"
    assert python(forking, FATATTN_CALL_LOG=" True").stderr.count("cache_cpu_convert") == 1
    assert python(SCRIPT, FATATTN_CALL_LOG=f"{tmp_path}/Log %p.JSON").stderr == ""
    (saved,) = tmp_path.iterdir()
    assert saved.stem[4:].isdecimal() and json.loads(saved.read_text())["rows"][0]["calls"] == 1
    for value, cause in {
        "banana": "it must be 1, 0, or",
        f"{tmp_path}/a/b.json": "cannot be written",
    }.items():
        assert cause in python(SCRIPT, check=False, FATATTN_CALL_LOG=value).stderr


def test_a_c_host_is_logged_too(tmp_path):
    program = compile_c("examples/c/decode.c", tmp_path)
    assert "attention_cpu" in run(program, FATATTN_CALL_LOG="1").stderr


def test_calls_carry_nvtx_ranges(info, tmp_path):
    nvcc = Path(shutil.which("nvcc") or "").resolve()
    folders = [
        nvcc.parent.parent,
        Path("/usr/local/cuda"),
        Path(np.__file__).parents[1] / "nvidia/cu13",
    ]
    headers = [f"-I{each}/include" for each in folders if (each / "include/nvtx3").exists()]
    if not info["cuda_runtime"] or not headers:
        pytest.skip("needs a CUDA build, and NVTX's headers")
    listener = tmp_path / "listener.so"
    run("cc", "-shared", "-fPIC", *headers, ROOT / "tests/native/nvtx_listener.c", "-o", listener)
    heard = python(SCRIPT, NVTX_INJECTION64_PATH=str(listener)).stdout
    assert heard.splitlines() == ["domain fatattn", "push quantize", "pop"]


@pytest.mark.gpu
def test_a_fallback_is_logged_with_its_reason(info, rng):
    if "decode_mma" not in info["devices"][0]["images"]:
        pytest.skip("needs tensor-core kernels")
    q = randn(rng, 1, 4, 2, 46)
    with fatattn.call_log() as log, pytest.warns(fatattn.FallbackWarning):
        Backend("auto").attention(q, q, q)
    assert "multiples of 8" in log.rows[0]["fallback"] and "multiples of 8" in str(log)


class Step:
    def __init__(self, rng, batch=4, keys=4096):
        self.q, self.out = (DeviceArray.from_numpy(randn(rng, batch, 1, 32, 128)) for _ in "qo")
        self.k = DeviceArray.empty((batch, keys, 8, 128), self.q.dtype)
        self.k.write(randn(rng, 9973))
        self.lengths = DeviceArray.from_numpy(ints([keys] * batch))
        self.workspace, self.stream = DeviceArray.empty([1 << 24], np.uint8), Stream()

    def __call__(self):
        arrays = {"kv_lens": self.lengths, "out": self.out, "workspace": self.workspace}
        fatattn.attention(self.q, self.k, self.k, **arrays, stream=self.stream)


@pytest.mark.gpu
def test_logging_does_not_break_a_capture(rng):
    captured, beside = Step(rng), Step(rng)
    with fatattn.call_log() as log:
        captured()
        expected = captured.out.to_numpy()
        graph = Graph(
            captured.stream, lambda: [captured(), beside(), beside(), log.rows, captured()]
        )
        captured.out.poison()
        graph.replay()
    assert same_bits(captured.out.to_numpy(), expected)
    summary = [(row["captured"], row["calls"], row["us"] is None) for row in log.rows]
    assert summary == [(False, 3, False), (True, 2, True)]


@pytest.mark.gpu
def test_gpu_calls_are_reported_at_exit_and_can_be_benched(command, tmp_path):
    script = """
        import numpy as np, fatattn
        from fatattn import _cuda
        x = np.ones((1, 40, 2, 64), np.float16)
        fatattn.attention(x, x, x)
        _cuda.use_device(0)
        fatattn.attention(*[_cuda.DeviceArray.from_numpy(x)] * 3)
    """
    path = tmp_path / "log.json"
    python(script, FATATTN_CALL_LOG=str(path))
    assert {row["device"] for row in json.loads(path.read_text())["rows"] if row["us"]} == {
        "CPU",
        "GPU 0",
    }
    assert "attention 2/2x64 1x40 q40 fp16" in command("bench", "--shapes", path)[1]


@pytest.mark.gpu
@pytest.mark.timing
def test_the_logged_time_is_the_gpus_and_the_host_does_not_wait(rng):
    step = Step(rng, batch=64, keys=32768)
    step()
    milliseconds = step.stream.milliseconds(lambda: [step() for _ in range(100)])
    with fatattn.call_log() as log:
        start = time.perf_counter()
        for _ in range(100):
            step()
        assert (time.perf_counter() - start) * 1000 < milliseconds / 2
    assert log.rows[0]["us"] == pytest.approx(milliseconds * 1000, rel=0.1)
