"""The GPU images in a file, read from its own headers.

A module is what one source file became: images of the same kernels for several architectures.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from mmap import mmap
from typing import Any

Data = bytes | mmap

ELF_MAGIC = b"\x7fELF"
FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)
_CUDA_MACHINE = 190
_PTX_KIND, _MACHINE_CODE_KIND = 1, 2
_CHIP_FLAG, _FAMILY_FLAG = 1 << 20, 1 << 21


class DamagedError(ValueError):
    pass


@dataclass(frozen=True, order=True)
class Arch:
    is_ptx: bool
    sm: int
    suffix: str = ""  # "a" for one chip, "f" for one family

    def __str__(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.sm}{self.suffix}"

    def runs_on(self, sm: int) -> bool:
        if self.suffix == "a":
            return sm == self.sm
        reaches_later_families = self.is_ptx and not self.suffix
        return sm >= self.sm and (reaches_later_families or sm // 10 == self.sm // 10)


@dataclass(frozen=True)
class Image:
    arch: Arch
    stored_bytes: int


Module = list[Image]


def _need(data: Data, end: int) -> None:
    if end > len(data):
        raise DamagedError(f"it is truncated: it has {len(data)} bytes, and refers to byte {end}")


def _fields(layout: str, data: Data, offset: int) -> tuple[Any, ...]:
    _need(data, offset + struct.calcsize(layout))
    return struct.unpack_from(layout, data, offset)


def sections(data: Data) -> Iterator[tuple[str, int, int]]:
    """The name, offset and size of each section of a 64-bit ELF file."""
    table, _, count, names_index = _fields("<Q10xHHH", data, 40)
    if not table:
        raise DamagedError("its section table has been stripped")

    def header(index: int) -> tuple[Any, ...]:
        return _fields("<II16xQQI20x", data, table + 64 * index)

    # Counts that do not fit 16 bits stand in the first entry.
    *_, large_count, large_index = header(0)
    names = header(large_index if names_index == 0xFFFF else names_index)[2]
    for index in range(count or large_count):
        name, _, offset, size, _ = header(index)
        _need(data, names + name + 1)
        text = data[names + name : data.find(b"\0", names + name)]
        yield text.decode(errors="replace"), offset, size


def _fatbin_images(data: Data, offset: int, end: int) -> Iterator[Image]:
    while offset < end:
        kind, header_bytes, size, sm, flags = _fields("<H2xIQ12xI8xQ", data, offset)
        offset += header_bytes + size
        if not header_bytes or offset > end:
            raise DamagedError("its GPU code is damaged: an image does not fit its module")
        if kind in (_PTX_KIND, _MACHINE_CODE_KIND):
            suffix = "a" if flags & _CHIP_FLAG else "f" if flags & _FAMILY_FLAG else ""
            yield Image(Arch(kind == _PTX_KIND, sm, suffix), header_bytes + size)


def _fatbins(data: Data, offset: int, end: int) -> Iterator[Module]:
    _need(data, end)
    while (offset := data.find(FATBIN_MAGIC, offset, end)) >= 0:
        header_bytes, size = _fields("<6xHQ", data, offset)
        first = offset + max(header_bytes, 16)
        offset = first + size
        _need(data, offset)
        yield list(_fatbin_images(data, first, offset))


def _cubin_arch(data: Data, found: list[tuple[str, int, int]]) -> Arch:
    abi_version, flags = _fields("<8xB39xI", data, 0)
    if abi_version < 8:
        return Arch(False, flags & 0xFF, "a" if flags & 0x800 else "")
    # Since CUDA 13, the suffix shows only in the options that the assembler noted.
    notes = (data[at : at + size] for name, at, size in found if name == ".note.nv.tkinfo")
    suffix = re.search(rb"-arch sm_\d+([af])", b"".join(notes))
    return Arch(False, flags >> 8 & 0xFF, suffix[1].decode() if suffix else "")


def modules_of(data: Data) -> list[Module]:
    """Of a library, a program, an object file, a fatbin, a cubin or PTX text."""
    if data[:4] == FATBIN_MAGIC:
        return list(_fatbins(data, 0, len(data)))
    if data[:4] != ELF_MAGIC:
        target = re.search(rb"^\s*\.target\s+sm_(\d+)([af]?)", data[:4096], re.MULTILINE)
        return (
            [[Image(Arch(True, int(target[1]), target[2].decode()), len(data))]] if target else []
        )
    word_size, byte_order, machine = _fields("<4xBB12xH", data, 0)
    if (word_size, byte_order) != (2, 1):
        return []  # CUDA is for 64-bit little-endian machines
    found = list(sections(data))
    if machine == _CUDA_MACHINE:
        return [[Image(_cubin_arch(data, found), len(data))]]
    return [
        module
        for name, offset, size in found
        if name == ".nv_fatbin"
        for module in _fatbins(data, offset, offset + size)
    ]
