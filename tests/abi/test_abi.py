"""The C ABI, held to what was released. No frozen header or layout may ever change."""

import re

import pytest

from programs import LIBRARY, PACKAGE, ROOT, compile_c, run

RELEASES = sorted((ROOT / "tests/abi").glob("v*"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def declarations(include):
    return re.sub(r"/\*.*?\*/", "", (include / "fatattn/fatattn.h").read_text(), flags=re.DOTALL)


def structs(release):
    return re.findall(r"typedef struct (\w+) \{(.*?)\}", declarations(release), re.DOTALL)


def prototypes(release):
    return re.findall(r"^FATATTN_API .*?;", declarations(release), re.DOTALL | re.MULTILINE)


def expressions(release):
    for name, body in structs(release):
        yield f"sizeof({name})"
        for field in re.findall(r"(\w+)(?:\[\w+\])?;", body):
            yield f"offsetof({name}, {field})"
            yield f"sizeof((({name}*)0)->{field})"
    yield from re.findall(r"(FATATTN_\w+) = ", declarations(release))
    yield from re.findall(r"#define (FATATTN_MAX_\w+)", declarations(release))


def layout(folder, release, include):
    """Repeating the released prototypes is an error unless they still agree with the header."""
    prints = (f'printf("{text} = %lld\\n", (long long){text});' for text in expressions(release))
    headers = (f"#include <{name}.h>" for name in ("fatattn/fatattn", "stddef", "stdio"))
    source = folder / "layout.c"
    source.write_text(
        "\n".join([*headers, *prototypes(release), "int main(void) {", *prints, "}\n"])
    )
    return run(compile_c(source, folder, include)).stdout


def values(text):
    return {name: int(value) for name, value in re.findall(r"(.+) = (.+)", text)}


def test_the_header_declares_nothing_that_is_not_frozen():
    assert declarations(PACKAGE / "include").split() == declarations(RELEASES[-1]).split()


@each_release
def test_sizes_offsets_and_constants(tmp_path, release):
    pinned = values((release / "layout.txt").read_text())
    current = values(layout(tmp_path, release, PACKAGE / "include"))
    for size in (f"sizeof({name})" for name, body in structs(release) if "struct_size" in body):
        assert current.pop(size) >= pinned.pop(size)
    assert current == pinned and len(pinned) > 200


def test_every_released_symbol_keeps_its_version():
    exported = run("nm", "-D", "--defined-only", "--format=just-symbols", LIBRARY).stdout.split()
    released = {
        re.search(r"(\w+)\(", prototype)[1]: release.name[1:]
        for release in reversed(RELEASES)
        for prototype in prototypes(release)
    }
    versioned = {f"{name}@@FATATTN_{version}" for name, version in released.items()}
    assert len(versioned) > 15 and versioned <= set(exported)


@each_release
@pytest.mark.parametrize("client", ["tests/native/abi_checks.c", "examples/c/decode.c"])
def test_a_client_of_the_released_header(tmp_path, release, client):
    run(compile_c(client, tmp_path, release))
