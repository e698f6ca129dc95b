"""What `fatattn new` writes and refuses. tests/build/test_new_project.py builds the result."""

import json
import re
from pathlib import Path

import pytest

from programs import ROOT


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): p.read_text() for p in paths if p.suffix != ".pyc"}


def own_files(folder):
    return {name: text for name, text in files_in(folder).items() if "fatkernels/" not in name}


def test_it_writes_the_example_with_its_own_fatkernels(command):
    Path("gram").mkdir()
    assert json.loads(command("new", "gram", "--json")[1]) == {"folder": str(Path.cwd() / "gram")}
    assert own_files(Path("gram")) == own_files(ROOT / "examples/custom_kernel")
    licence = {"LICENSE": (ROOT / "LICENSE").read_text()}
    assert files_in(Path("gram/fatkernels")) == files_in(ROOT / "native/fatkernels") | licence
    assert [path.name for path in Path().iterdir()] == ["gram"]


def test_it_uses_the_name_everywhere(command):
    assert command("new", "My_norm2")[0] == 0
    files = own_files(Path("My_norm2"))
    assert not re.search("gram", str(files), re.IGNORECASE)
    assert {"My_norm2/__init__.py", "test_My_norm2.py", "c-api/My_norm2.h"} < set(files)
    assert "MY_NORM2_TIER" in files["README.md"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *(
            (name, "not an identifier")
            for name in [
                "",
                "my-kernels",
                "2d",
                "a b",
                "a/b",
                "..",
                "a\n",
                "é",
                "class",
                "_a",
                "a_",
            ]
        ),
        *((name, "is taken") for name in ["json", "torch", "fatkernels", "explain", "x", "sha1"]),
        ("a" * 65, "may have 64"),
    ],
)
def test_it_refuses_a_name_that_would_not_work(command, name, words):
    status, text = command("new", name)
    assert status == 1 and words in text and not list(Path().iterdir())


def test_it_overwrites_nothing(command):
    Path("folder").mkdir()
    Path("folder/README.md").write_text("mine")
    Path("file").write_text("mine")
    Path("link").symlink_to("nowhere")
    for name in ("folder", "file", "link"):
        status, text = command("new", name)
        assert status == 1 and "exists already" in text
    assert files_in(Path()) == {"folder/README.md": "mine", "file": "mine"}


def test_the_users_own_files_are_short():
    files = own_files(ROOT / "examples/custom_kernel")
    code = (text for name, text in files.items() if not name.startswith(("c-api", "README")))
    assert sum(bool(line) for text in code for line in text.splitlines()) < 145
