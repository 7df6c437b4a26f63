"""Reads a compiled kernel's machine code, and its parameters' sizes, out of its object file."""

import re
import struct
from collections.abc import Iterator

_START = re.compile(rb"\x7fELF\x02\x01.{12}\xbe\x00", re.DOTALL)  # of an ELF file for CUDA
_HEADER = struct.Struct("<32xQQ6xHHHHH")
_SECTION = struct.Struct("<I20xQQ")  # the name, offset and size
_ATTRIBUTE, _SIZED, _PARAMETER = struct.Struct("<BBH"), 4, 0x17  # in a section .nv.info.KERNEL


def find_cubin(object_file: bytes) -> bytes:
    (start,) = (match.start() for match in _START.finditer(object_file))
    segments, sections, *entries, _ = _HEADER.unpack_from(object_file, start)
    size = max(segments + entries[0] * entries[1], sections + entries[2] * entries[3])
    return object_file[start : start + size]


def parameter_sizes(cubin: bytes, kernel: str) -> list[int]:
    """List the bytes of each of a kernel's parameters."""
    return [size for _, size in sorted(_parameters(_section(cubin, f".nv.info.{kernel}")))]


def _section(cubin: bytes, name: str) -> bytes:
    _, table, _, _, step, count, names = _HEADER.unpack_from(cubin)
    sections = [_SECTION.unpack_from(cubin, table + i * step) for i in range(count)]
    (content,) = (
        cubin[start : start + size]
        for place, start, size in sections
        if cubin.startswith(f"{name}\0".encode(), sections[names][1] + place)
    )
    return content


def _parameters(info: bytes) -> Iterator[tuple[int, int]]:
    at = 0
    while at < len(info):
        form, attribute, size = _ATTRIBUTE.unpack_from(info, at)
        if attribute == _PARAMETER:
            ordinal, bits = struct.unpack_from("<4xH2xI", info, at + _ATTRIBUTE.size)
            yield ordinal, bits >> 18
        at += _ATTRIBUTE.size + size * (form == _SIZED)
