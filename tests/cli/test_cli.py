import json
import multiprocessing
import re
import sys
import time

import pytest

import fatattn
from fatattn._bench.chart import write_chart
from fatattn.cli import _check
from fatattn.cli._shapes import workload_of
from harness import bf16_arch
from programs import ROOT, run


def test_info(command, info):
    assert json.loads(command("info", "--json")[1]) == info
    text = run(sys.executable, "-m", "fatattn", "info").stdout
    assert "decode_mma" in text and (info["problem"] or info["devices"][0]["name"]) in text


def test_check_passes_and_says_what_it_could_not_run(command, info):
    status, text = command("check")
    assert status == 0 and "attention_cpu" in text and "cases passed" in text
    assert ("No GPU kernel was checked" in text) == bool(info["problem"])


@pytest.mark.parametrize("spoil", [lambda x: x * 1.05, lambda x: x * float("nan")])
def test_check_fails_on_a_wrong_result(command, monkeypatch, spoil):
    merge = fatattn.reference.merge
    monkeypatch.setattr(fatattn.reference, "merge", lambda *parts: [spoil(merge(*parts)[0])])
    status, text = command("check", "--json")
    assert status == 1 and "cache_cpu_merge is wrong on CPU" in json.loads(text)["failures"]


def test_a_report_has_each_kernel_and_nothing_personal(command, info, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FATATTN_TUNING", secret := str(tmp_path / "a name.json"))
    monkeypatch.setattr(_check, "_groups", lambda *_: [])

    def fail(*_):
        raise RuntimeError(f"no use for {secret}")

    monkeypatch.setattr(fatattn.reference, "merge", fail)
    assert command("check", "--report")[0] == 1
    text = (tmp_path / "fatattn-report.json").read_text()
    report = json.loads(text)
    assert "the check stopped on CPU: no use for <the tuning file>" in report["failures"]
    assert "a name" not in text and tmp_path.name not in text and not report["passed"]
    assert [gpu["name"] for gpu in report["gpus"]] == [gpu["name"] for gpu in info["devices"]]
    assert report["cuda_driver"] == info["cuda_driver"] and len(report["results"]) > 3
    assert all(row["us"] > 0 and row["error_over_bound"] <= 1 for row in report["results"])
    status, text = command("check", "--report", tmp_path / "no folder/report.json")
    assert status == 1 and "report.json cannot be written" in text


def test_a_child_reports_its_outcomes_or_is_stopped(monkeypatch):
    outcomes = _check._in_child(_check._run_all, -1, ["mla_cpu"])
    assert outcomes[0].kernel == "mla_cpu" and outcomes[0].excess <= 1
    monkeypatch.setattr(_check, "_CHILD_SECONDS", 1)
    with pytest.raises(RuntimeError, match="no answer in 1 seconds"):
        _check._in_child(time.sleep, 600)
    assert not multiprocessing.active_children()


def test_explain(command):
    arch = bf16_arch()
    status, text = command(
        "explain", "qwen3.5-27b", "--arch", arch, "--keys", "32k", "--k-format", "Q8_0"
    )
    assert (
        status == 0
        and "32768 keys" in text
        and "k q8_0, v bf16" in text
        and "decode_mma_d256_r8" in text
    )
    decision = json.loads(command("explain", "--arch", arch, "--dim", 100, "--json")[1])
    assert decision["tier"] == "simt" and "multiples of 8" in decision["fallback"]
    assert "mla_mma_r16" in command("explain", "deepseek-v3-mla", "--heads", 16, "--arch", arch)[1]
    assert "exact segments" in command("explain", "kimi-linear", "--heads", 4, "--arch", arch)[1]


def test_the_manual_shows_what_explain_prints(command, info):
    if not {"sm_80", "sm_86"} & set(info["groups"]["prefill_mma"]["images"]):
        pytest.skip("this build has no machine code for sm_86")
    page = (ROOT / "docs/dispatch.md").read_text()
    words, shown = re.search(r"\$ fatattn (.*?)\n(.*?)```", page, re.DOTALL).groups()
    assert command(*words.split())[1].replace("image sm_80", "image sm_86") == shown


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["explain", "gpt-9"], "'gpt-9' is not a known model"),
        (["explain", "--heads", 7], "7 heads"),
        (["explain", "--arch", "hopper"], "arch is 'hopper'"),
        (["explain", "--dim", 72, "--format", "q4_0"], "multiple of 32"),
        (["explain", "kimi-linear", "--keys", 5], "--keys does not apply to kimi-linear"),
        (["explain", "--gate", "scalar"], "--gate does not apply to llama3-8b"),
        (["bench", "--chart", "figure.doc"], "must end in"),
        (["bench", "--chart", "no/such/folder.png"], "does not exist"),
    ],
)
def test_bad_arguments(command, words, message):
    status, text = command(*words)
    assert status == 1 and message in text


def test_bench_without_a_gpu_says_so(command, info):
    if not info["problem"]:
        pytest.skip("this machine has a GPU")
    assert command("bench") == (1, f"fatattn bench: {info['problem']}\n")


def test_bytes_and_operations_of_a_workload():
    workload = workload_of("llama3-8b", format="q4_0", keys=1000, queries=2, batch=3)
    assert workload.bytes == 3 * (1000 * 8 * 2 * 72 + 2 * 2 * 32 * 128 * 2)
    assert workload.flops == 3 * 32 * (999 + 1000) * 128 * 4
    workload = workload_of("qwen3-next-gdn", queries=10)
    assert workload.bytes == 10 * 2 * (2 * (16 + 32) * 128 + 2 * 32) + 2 * 32 * 128 * 128 * 4


def test_a_chart_names_each_case_and_peer(tmp_path):
    results = [
        {"name": "first", "us": 5, "peers_us": {"cudnn": 9}},
        {"name": "second", "us": 7, "peers_us": {}},
    ]
    write_chart({"gpu": "a card", "results": results}, tmp_path / "chart.svg")
    (chart,) = tmp_path.iterdir()
    assert all(word in chart.read_text() for word in ("first", "second", "cudnn", "9.0 µs"))


@pytest.mark.gpu
def test_bench(command, tmp_path):
    words = [
        "bench",
        "gpt-oss",
        "--batch",
        32,
        "--format",
        "q8_0",
        "--chart",
        tmp_path / "c.png",
        "--json",
    ]
    status, text = command(*words)
    (row,) = json.loads(text)["results"]
    assert status == 0 and row["kernel"].startswith("decode_") and 1 < row["gb_per_s"] < 20000
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")
    (row,) = json.loads(command("bench", "qwen3-next-gdn", "--queries", 500, "--json")[1])[
        "results"
    ]
    assert row["kernel"].startswith("kda_") and 1 < row["gb_per_s"] < 20000


SPARSE_MODELS = {
    "deepseek-v3-mla-fp8": "mla_gather_",
    "deepseek-v3.2-sparse": "mla_gather_",
    "deepseek-v4-sparse": "mla_gather_",
    "deepseek-v3.2-indexer": "indexer_",
    "deepseek-v3.2-append": "cache_",
}


@pytest.mark.parametrize("name", ["explain", pytest.param("bench", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("model", "kernel"), SPARSE_MODELS.items())
def test_the_sparse_and_fp8_models(command, info, name, model, kernel):
    images = info["groups"]["mla_gather_mma"]["images"]
    if not images:
        pytest.skip("this build has no mma tier")
    arch = ["--arch", images[0].split("_")[1]] if name == "explain" else []
    status, text = command(name, model, *arch, "--json")
    answer = json.loads(text) if name == "explain" else json.loads(text)["results"][0]
    assert status == 0 and answer["kernel"].startswith(kernel) and not answer.get("fallback")
