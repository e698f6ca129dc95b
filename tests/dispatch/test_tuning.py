"""Tuning files, and `fatattn tune`. Nothing in tests/data/tuning-v1.json may ever change."""

import codecs
import json
import os
import re
import time
from functools import partial

import numpy as np
import pytest

import fatattn
from fatattn._bench import sweep, tuning_file
from fatattn._bench.sweep import Candidate, winner_of
from fatattn._cuda import DeviceArray
from fatattn._info import library_info
from fatattn.cli import _tune
from fatattn.cli._shapes import workload_of
from programs import ROOT

SAMPLE = ROOT / "tests/data/tuning-v1.json"
TEXT = SAMPLE.read_text()
CARD = json.loads(TEXT)["gpus"][0]
STEP = workload_of("llama3-8b", batch=32)


def decide(workload, arch="sm_90", **options):
    if not {"sm_80", "sm_90"} <= {*library_info()["groups"]["decode_mma"]["images"]}:
        pytest.skip("needs a build for sm_80 and sm_90")
    arguments = workload.arguments(lambda _, *array: DeviceArray.placeholder(*array))
    return fatattn.explain(
        workload.operation, **arguments, arch=arch, options=fatattn.Options(**options)
    )


@pytest.fixture
def use(tmp_path, monkeypatch):
    def saved(content):
        path = tmp_path / "my tuning.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        monkeypatch.setenv("FATATTN_TUNING", str(path))
        return path

    return saved


@pytest.mark.parametrize(
    ("row", "workload", "effect"),
    [
        (1, STEP, "of 160 threads"),
        (1, workload_of("llama3-8b", batch=17, keys=100, capacity=2049), "of 160 threads"),
        (2, workload_of("llama3-8b", keys=32768, format="q4_0"), "at most 4 parts"),
        (3, workload_of("llama3-8b", batch=16, queries=4), "prefill_mma_d128_r16"),
        (4, workload_of("deepseek-v3-mla", heads=16, batch=8), None),
        (5, workload_of("kimi-linear"), "exact segments of 2048"),
    ],
)
def test_every_row_of_a_version_1_file_takes_effect(use, row, workload, effect):
    usual = decide(workload)
    path = use(TEXT)
    tuned = decide(workload)
    assert f"row {row} of {path}, measured on A Made-Up Card" in str(tuned)
    assert re.findall("launch.*", str(tuned)) != re.findall("launch.*", str(usual))
    assert not effect or (effect in str(tuned) and effect not in str(usual))
    assert tuned.workspace_bytes == usual.workspace_bytes


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"batch": 33}, {}, "has no row for this shape"),
        ({"format": "q8_0"}, {}, "has no row for this shape"),
        ({}, {"batch_invariant": True}, "is not used with"),
        ({}, {"tier": "mma"}, "is not used with"),
        ({}, {"as_arch": "sm_80"}, "is not used with"),
        ({}, {"arch": "sm_80"}, "derived from sm_90 for an A100\n"),
    ],
    ids=str,
)
def test_where_no_row_applies_the_plan_is_the_usual_one(use, changes, options, words):
    workload = workload_of("llama3-8b", **{"batch": 32} | changes)
    usual = str(decide(workload, **options))
    use(TEXT)
    text = str(decide(workload, **options))
    assert words in text and text.partition("kernel:")[2] == usual.partition("kernel:")[2]


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n"),
        json.dumps(json.loads(TEXT), separators=(",", ":"), sort_keys=True),
        json.dumps(json.loads(TEXT), indent="\t") + "\n\n",
        TEXT.replace("4096", "4096.0").replace('"rows"', '"note": "mine", "rows"'),
    ],
    ids=["mark", "crlf", "sorted", "tabs", "rewritten"],
)
def test_the_way_it_was_saved_changes_nothing(use, content):
    use(content)
    assert library_info()["tuning_file"]["gpus"][0]["rows"] == 5
    assert "of 160 threads" in str(decide(STEP))


@pytest.mark.parametrize("typed", [' "{}/t.json" ', "{}/t.json\r", "~/t.json"])
def test_the_path_as_people_type_it(tmp_path, monkeypatch, typed):
    (tmp_path / "t.json").write_text(TEXT)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FATATTN_TUNING", typed.format(tmp_path))
    assert library_info()["tuning_file"]["gpus"][0]["rows"] == 5


DAMAGE = {
    "is damaged: parse error at line": TEXT[:700],
    "empty input": "",
    "is not UTF-8": TEXT.encode("utf-16"),
    "ill-formed UTF-8": TEXT.encode().replace(b"Card", b"\xff"),
    "is too large": TEXT + " " * 2**20,
    "nested too deeply": "[" * 100000,
    'lacks "format"': "[1]",
    "is from a newer fatattn: it has version 2": '{"format": "fatattn tuning", "version": 2}',
    "gpus[0].rows[0].choice.warps is -5": TEXT.replace('"warps": 5', '"warps": -5'),
    'warps is "5"': TEXT.replace('"warps": 5', '"warps": "5"'),
    "choice.wraps is not a known setting": TEXT.replace("warps", "wraps"),
    'the key "blocks" twice': TEXT.replace("warps", "blocks"),
    "must be one of mma, wgmma": TEXT.replace('"mma"', '"simt"'),
    "shape.capacity is missing": TEXT.replace("capacity", "keys"),
    "same shapes as an earlier row": json.dumps(tuning_file.document(CARD, CARD["rows"] * 2)),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_named_with_the_cause(use, command, cause):
    path = use(DAMAGE[cause])
    before = path.read_bytes()
    for words in (["info"], ["explain", "--arch", "sm_90"], ["tune"]):
        status, text = command(*words)
        assert status == 1 and cause in text and str(path) in text
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "content",
    [
        json.dumps([{}] * 100000),
        json.dumps(tuning_file.document(CARD, [{}] * 100000)),
        json.dumps({str(key): {} for key in range(70000)}),
        TEXT.replace('"warps": 5', f'"warps": {[1] * 100000}'),
        TEXT.replace("warps", "w" * 200000, 1),
        '"' + "x" * 900000,
    ],
    ids=["objects", "rows", "keys", "value", "name", "string"],
)
def test_a_large_bad_file_is_refused_quickly_and_briefly(use, command, content):
    usual = len(command("info")[1])  # it grows with the build's architectures
    use(content)
    start = time.process_time()
    status, text = command("info")
    assert status == 1 and "too large" not in text
    assert len(text) < usual + 700 and time.process_time() - start < 1


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "No such file"), ("pipe", "not a file"), ("", "not a file")]
)
def test_a_path_with_no_file(tmp_path, monkeypatch, name, cause):
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.setenv("FATATTN_TUNING", str(tmp_path / name))
    assert cause in library_info()["tuning_file"]["problem"]


@pytest.mark.gpu
def test_a_file_for_another_card(use, command, info):
    path = use(TEXT)
    for name in ("info", "explain"):
        status, text = command(name)
        assert status == 1 and f"{path} (FATATTN_TUNING) was made for another card" in text
        assert "A Made-Up Card" in text and info["devices"][0]["name"] in text


def test_a_winner_gains_two_percent_with_no_overlap():
    default = Candidate({}, "", [100, 100.5, 101])
    slight, noisy, good, best = (
        Candidate({"warps": 1}, "", times)
        for times in ([98.6, 98.7, 98.8], [80, 81, 100], [97, 98, 99.9], [90, 91, 99])
    )
    assert winner_of(default, []) is None and winner_of(default, [slight, noisy]) is None
    assert winner_of(default, [slight, noisy, good]) is good
    assert winner_of(default, [good, best]) is best


@pytest.mark.parametrize("factor", [1.05, np.nan])
def test_one_wrong_row_is_noticed(rng, factor):
    reference = rng.standard_normal((5000, 128), np.float32)
    result = reference.astype(np.float16)
    assert sweep.agrees(result, reference)
    result[77] *= factor
    assert not sweep.agrees(result, reference)


@pytest.mark.parametrize("sm", [80, 86, 90])
def test_every_standard_shape_has_distinct_candidates_that_fit_the_card(sm):
    device = CARD | {"sm": sm}
    most_bytes = {80: 163, 86: 99, 90: 227}[sm] * 1024
    for workload in _tune._STANDARD:
        plans = [
            str(decide(workload, sm))
            for _ in sweep.candidates(workload, device, partial(decide, workload, sm))
        ]
        assert len(plans) >= 2 and all("row 1 of" in plan for plan in plans), workload
        assert max(map(int, re.findall(r"(\d+) bytes of shared", "".join(plans)))) <= most_bytes


def test_updating_replaces_only_what_was_swept(use, tmp_path):
    target = use(codecs.BOM_UTF8 + TEXT.encode())
    target.chmod(0o640)
    link = tmp_path / "link.json"
    link.symlink_to(target)
    first, second, *others = CARD["rows"]
    fresh = {"shape": first["shape"] | {"batch": 20}, "choice": {"warps": 8}}
    tuning_file.update(link, CARD, [fresh["shape"], second["shape"]], [fresh])
    tuning_file.update(link, CARD | {"name": "Another"}, [first["shape"]], [first])
    assert [gpu["rows"] for gpu in json.loads(target.read_text())["gpus"]] == [
        [*others, fresh],
        [first],
    ]
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o640


def test_an_interrupted_or_oversized_write_leaves_the_old_file(use, monkeypatch):
    path = use(TEXT)
    with pytest.raises(ValueError, match="too large"):
        tuning_file.update(path, CARD | {"name": "x" * 2**20}, [], [])

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tuning_file.update(path, CARD, [row["shape"] for row in CARD["rows"]], [])
    assert path.read_text() == TEXT and [*path.parent.iterdir()] == [path]


def test_tune_refuses_early(command, info, tmp_path):
    assert "folder is missing" in command("tune", "-o", tmp_path / "a/b.json")[1]
    if info["problem"]:
        assert command("tune", "-o", tmp_path / "b.json") == (
            1,
            f"fatattn tune: {info['problem']}\n",
        )
    assert not [*tmp_path.iterdir()]


SMALL = ["--keys", 2000, "--batch", 8]


@pytest.mark.gpu
def test_what_tune_writes_is_what_then_runs(command, monkeypatch, tmp_path):
    path = tmp_path / "tuning.json"
    monkeypatch.setenv("FATATTN_TUNING", str(path))
    monkeypatch.setattr(_tune, "winner_of", lambda default, others: None)
    status, text = command("tune", *SMALL)
    assert (
        status == 0
        and "no winner" in text
        and library_info()["tuning_file"]["gpus"][0]["rows"] == 0
    )

    path = tmp_path / "other.json"
    monkeypatch.setenv("FATATTN_TUNING", str(path))
    timed = []
    monkeypatch.setattr(_tune, "winner_of", lambda _, others: timed.extend(others) or others[-1])
    assert command("tune", *SMALL)[0] == 0
    assert len(timed) > 5 and {len(candidate.microseconds) for candidate in timed} == {20}
    assert f"row 1 of {path}" in command("explain", *SMALL)[1]
    assert f"1 row(s) of {path}" in command("info")[1]


@pytest.mark.gpu
def test_a_wrong_candidate_is_reported_and_never_timed(command, monkeypatch, tmp_path):
    verdicts = iter([True, False])
    monkeypatch.setattr(sweep, "agrees", lambda *_: next(verdicts, True))
    status, text = command("tune", *SMALL, "--json", "-o", tmp_path / "tuning.json")
    (result,) = json.loads(text)["results"]
    assert status == 1 and len(result["wrong"]) == 1
    assert result["wrong"][0]["choice"] not in [each["choice"] for each in result["candidates"]]
