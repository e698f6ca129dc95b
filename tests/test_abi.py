"""The C ABI, held to what was released. Nothing in tests/abi/v1 may ever change."""

import re

import pytest

from programs import LIBRARY, PACKAGE, ROOT, compile_c, run

FROZEN = ROOT / "tests/abi/v1"
HEADER = re.sub(r"/\*.*?\*/", "", (FROZEN / "fatattn/fatattn.h").read_text(), flags=re.DOTALL)
STRUCTS = re.findall(r"typedef struct (\w+) \{(.*?)\}", HEADER, re.DOTALL)
PROTOTYPES = re.findall(r"^FATATTN_API .*?;", HEADER, re.DOTALL | re.MULTILINE)


def expressions():
    for name, body in STRUCTS:
        yield f"sizeof({name})"
        for field in re.findall(r"(\w+)(?:\[\w+\])?;", body):
            yield f"offsetof({name}, {field})"
            yield f"sizeof((({name}*)0)->{field})"
    yield from re.findall(r"(FATATTN_\w+) = ", HEADER)
    yield from re.findall(r"#define (FATATTN_MAX_\w+)", HEADER)


def layout(folder, include):
    """Repeating the released prototypes is an error unless they still agree with the header."""
    prints = (f'printf("{text} = %lld\\n", (long long){text});' for text in expressions())
    headers = (f"#include <{name}.h>" for name in ("fatattn/fatattn", "stddef", "stdio"))
    source = folder / "layout.c"
    source.write_text("\n".join([*headers, *PROTOTYPES, "int main(void) {", *prints, "}\n"]))
    return run(compile_c(source, folder, include)).stdout


def values(text):
    return {name: int(value) for name, value in re.findall(r"(.+) = (.+)", text)}


def test_sizes_offsets_and_constants(tmp_path):
    pinned = values((FROZEN / "layout.txt").read_text())
    current = values(layout(tmp_path, PACKAGE / "include"))
    for size in (f"sizeof({name})" for name, body in STRUCTS if "struct_size" in body):
        assert current.pop(size) >= pinned.pop(size)
    assert current == pinned and len(pinned) > 200


def test_every_released_symbol_keeps_its_version():
    exported = run("nm", "-D", "--defined-only", "--format=just-symbols", LIBRARY).stdout.split()
    released = {re.search(r"(\w+)\(", prototype)[1] + "@@FATATTN_1" for prototype in PROTOTYPES}
    assert len(released) > 15 and released <= set(exported)


@pytest.mark.parametrize("client", ["tests/native/abi_checks.c", "examples/c/decode.c"])
def test_a_client_of_the_released_header(tmp_path, client):
    run(compile_c(client, tmp_path, FROZEN))
