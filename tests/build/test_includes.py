"""Rules of the native sources, such as the direction of includes that docs/internals.md draws."""

import re
from pathlib import PurePosixPath

import pytest

from programs import ROOT

NATIVE = ROOT / "native"
# Each may include those before it.
LAYERS = ["fatkernels", "include", "common", "tuning", "log", "api", "ops"]
OVER_THE_HEADER = ["bindings"]  # these know only what a user of the library does


def is_allowed(source, target):
    source, target = PurePosixPath(source).parent.parts, PurePosixPath(target).parent.parts
    if source[0] == "integrations":
        return target == source or target[0] == "include"
    if source[0] in OVER_THE_HEADER:
        return target[0] in (source[0], "include") or target[:2] == ("fatkernels", "python")
    if target[0] not in LAYERS or LAYERS.index(target[0]) > LAYERS.index(source[0]):
        return False
    if source[:2] == ("fatkernels", "ptx"):
        return target == source
    is_family = source[0] == "ops" and len(source) > 2
    if target[0] != "ops":
        return not (is_family and target[0] in ("api", "log"))
    if (source[1], target[1]) == ("gather", "attention"):  # it is the rest of mla
        return target[2:] in ((), ("common",))
    if target[1] != source[1]:
        return target == ("ops", "cache") and not is_family
    return target[2:] == ("common",) or target == source[: len(target)]


def includes():
    for file in NATIVE.rglob("*"):
        if file.suffix not in (".h", ".cpp", ".cu", ".cuh"):
            continue
        for name in re.findall(r'^\s*#\s*include ["<](.+)[">]', file.read_text(), re.MULTILINE):
            for folder in (file.parent, NATIVE, NATIVE / "include"):
                if (folder / name).is_file():
                    yield file.relative_to(NATIVE), (folder / name).resolve().relative_to(NATIVE)
                    break


def test_includes_point_one_way():
    pairs = list(includes())
    assert len(pairs) > 300
    assert [f"{a} includes {b}" for a, b in pairs if not is_allowed(a, b)] == []


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("fatkernels/runtime/select.h", "common/views.h"),
        ("fatkernels/runtime/error.h", "include/fatattn/fatattn.h"),
        ("fatkernels/ptx/mma.cuh", "fatkernels/runtime/plan.h"),
        ("api/call.h", "ops/kda/problem.h"),
        ("bindings/call.cpp", "api/call.h"),
        ("integrations/ggml/node.cpp", "fatkernels/python/call.h"),
        ("ops/attention/decision.cpp", "ops/attention/decode/params.h"),
        ("ops/attention/common/kernel.h", "ops/attention/mla/params.h"),
        ("ops/attention/mla/plan.cpp", "ops/attention/prefill/params.h"),
        ("ops/attention/decode/plan.cpp", "ops/attention/decode/hopper/params.h"),
        ("ops/attention/mla/plan.cpp", "api/call.h"),
        ("ops/attention/api.cpp", "ops/gather/args.h"),
        ("ops/gather/attend/plan.cpp", "ops/attention/mla/params.h"),
        ("ops/kda/args.cpp", "ops/attention/problem.h"),
    ],
)
def test_the_rule_refuses_each_wrong_direction(source, target):
    assert not is_allowed(source, target)


def test_no_kernel_discards_lines_of_l2():
    """ops/attention/common/arrivals.cuh says why."""
    sources = [*NATIVE.rglob("*.cu"), *NATIVE.rglob("*.cuh")]
    assert sources and [path for path in sources if "discard.global" in path.read_text()] == []
