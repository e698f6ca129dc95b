"""`fatattn inspect`, on our library, on other people's files and on damaged ones."""

import json
import re
import struct
import zipfile

import pytest

from fatattn._binary.kernels import find_cuobjdump
from fatattn.cli import _inspect, main
from programs import LIBRARY, PACKAGE, run

PTX, MACHINE_CODE = 1, 2
CHIP, FAMILY = 1 << 20, 1 << 21


@pytest.fixture
def inspect(capsys):
    def command(file, *flags):
        status = main(["inspect", str(file), *flags])
        out, errors = capsys.readouterr()
        assert bool(status) == bool(errors) != bool(out)
        return errors or (json.loads(out) if "--json" in flags else out)

    return command


@pytest.fixture
def without_cuobjdump(monkeypatch):
    monkeypatch.setattr(_inspect, "find_cuobjdump", lambda: None)


@pytest.fixture
def groups(info):
    if not info["cuda_runtime"]:
        pytest.skip("this build has no GPU code")
    return info["groups"]


def fatbin(*images):
    entries = b"".join(
        struct.pack("<H2xIQ12xI8xQ16x", kind, 64, 8, sm, flags) + bytes(8)
        for kind, sm, flags in images
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def wheel_of(folder, **files):
    with zipfile.ZipFile(folder / "a b.whl", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return folder / "a b.whl"


def test_it_finds_what_the_registry_claims(inspect, groups, without_cuobjdump, tmp_path):
    claimed = [image for group in groups.values() for image in group["images"]]
    for file in (LIBRARY, wheel_of(tmp_path, library=LIBRARY.read_bytes(), notes="text")):
        report = inspect(file, "--json")
        found = {row["arch"]: row["modules"] for row in report["archs"]}
        assert found == {image: claimed.count(image) for image in claimed}
        stored = sum(row["stored_bytes"] for row in report["archs"])
        assert 0.2 < stored / LIBRARY.stat().st_size < 1
    assert "`inspect` extra" in inspect(LIBRARY)


def test_kernels_agree_with_their_machine_code(inspect, groups):
    cuobjdump = find_cuobjdump()
    arch = groups["cache_simt"]["images"][0]
    if not cuobjdump or arch.startswith("compute"):
        pytest.skip("needs cuobjdump and machine code")
    kernels = inspect(LIBRARY, "--json")["kernels"]
    (merge,) = (k for k in kernels if k["arch"] == arch and "<fatattn::MergeProblem>" in k["name"])
    symbol = re.search(r"_Z\w+MergeProblem\w+", run(cuobjdump, "-res-usage", LIBRARY).stdout)[0]
    path = str(PACKAGE / cuobjdump).rpartition("/")[0]
    sass = run(cuobjdump, "-sass", "-arch", arch, "-fun", symbol, LIBRARY, PATH=path).stdout
    last_address = max(int(text, 16) for text in re.findall(r"/\*([0-9a-f]{4,5})\*/", sass))
    assert merge["code_bytes"] - last_address in (8, 16)
    assert 0 < merge["registers"] - max(map(int, re.findall(r"\bR(\d+)", sass))) <= 8
    assert all("cutlass" in kernel["name"] for kernel in kernels if kernel["stack_bytes"])
    assert inspect(LIBRARY, "--kernels").count("MergeProblem>") >= 1


@pytest.mark.parametrize(
    ("image", "gpus"),
    [
        ((MACHINE_CODE, 86, 0), "sm_86 sm_87 sm_89"),
        ((MACHINE_CODE, 100, CHIP), "sm_100"),
        ((MACHINE_CODE, 100, FAMILY), "sm_100 sm_103"),
        ((PTX, 90, CHIP), "sm_90"),
        ((PTX, 100, FAMILY), "sm_100 sm_103"),
        ((PTX, 110, 0), "sm_110 sm_120 sm_121 later"),
    ],
)
def test_which_gpus_run_an_image(inspect, without_cuobjdump, tmp_path, image, gpus):
    rows = inspect(wheel_of(tmp_path, code=fatbin(image)), "--json")["gpus"]
    assert [row["arch"] for row in rows if not row["missing_modules"]] == gpus.split()


def test_a_gpu_that_runs_only_some_modules(inspect, without_cuobjdump, tmp_path):
    modules = fatbin((MACHINE_CODE, 80, 0), (PTX, 80, 0)) + fatbin((MACHINE_CODE, 90, CHIP))
    text = " ".join(inspect(wheel_of(tmp_path, code=modules)).split())
    assert "T4, RTX 20 no" in text and "A100 1 of 2 modules" in text
    assert "H200 yes, 1 through PTX" in text and "B200 1 of 2 modules, through PTX" in text


def test_loose_ptx_in_a_wheel(inspect, tmp_path):
    wheel = wheel_of(tmp_path, **{"k.ptx": "// made by hand\r\n.version 8.0\r\n.target sm_90a\r\n"})
    assert [row["arch"] for row in inspect(wheel, "--json")["archs"]] == ["compute_90a"]


def test_no_gpu_code(inspect, tmp_path):
    (module,) = PACKAGE.glob("_native*.so")
    for file in (module, wheel_of(tmp_path, module=module.read_bytes(), empty="")):
        assert "holds no GPU code" in inspect(file)


@pytest.mark.parametrize("kept", [4, 63, 5000, -100])
def test_truncated_files(inspect, tmp_path, kept):
    library = next(PACKAGE.glob("_native*.so")).read_bytes()
    for content in (library, wheel_of(tmp_path, library=library).read_bytes()):
        (tmp_path / "cut").write_bytes(content[:kept])
        assert re.search("cut .*truncated", inspect(tmp_path / "cut"))
    assert re.search("inner in .*truncated", inspect(wheel_of(tmp_path, inner=library[:kept])))


def test_other_files(inspect, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("hello")
    for name, words in [
        ("empty", "is empty"),
        ("text", "neither a wheel nor"),
        ("missing", "does not exist"),
        ("", "is not a file"),
    ]:
        assert words in inspect(tmp_path / name)


def test_random_damage_gets_an_answer(inspect, without_cuobjdump, tmp_path, rng):
    whole = fatbin((MACHINE_CODE, 80, 0), (PTX, 80, 0)) * 2
    library = next(PACKAGE.glob("_native*.so")).read_bytes()
    answers = set()
    for content in [whole] * 60 + [library] * 60:
        damaged = bytearray(content)
        for place in rng.integers(-min(len(content) - 4, 2000), 64, 6):
            damaged[place] = rng.integers(256)
        (tmp_path / "file").write_bytes(damaged)
        answers.add(type(inspect(tmp_path / "file", "--json")))
    assert answers == {str, dict}
