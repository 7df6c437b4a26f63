"""Bring a kernel's layout objects out of either language, as plain Python, with no GPU."""

import ctypes
import json
from collections.abc import Callable, Mapping
from typing import Any

from cutegemm.lab.layout import Layout
from cutegemm.lab.threads import Copy, Mma, ThreadMap


def capture(build: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
    """Call `build` at trace time; turn what it returns into `Mma`s, `Copy`s and `Layout`s.

    The DSL's layouts exist only while it traces, so `build` runs inside a function that is
    compiled and thrown away. Its values are `TiledMma`s, `TiledCopy`s and static layouts.
    """
    import cutlass.cute as cute

    records: dict[str, Any] = {}

    def record() -> None:
        records.update((name, _record(name, value)) for name, value in build().items())

    @cute.jit
    def trace() -> None:
        record()

    cute.compile(trace, options="--gpu-arch sm_90a")
    return {name: _read(fields) for name, fields in records.items()}


def described(library: ctypes.CDLL) -> dict[str, Any]:
    """The same from C++: the objects that a built `.cu` file names in `LAB_DESCRIBE`."""
    library.lab_describe.restype = ctypes.c_char_p
    return parse_description(library.lab_describe().decode())


def parse_description(text: str) -> dict[str, Any]:
    """Read what `lab::Description::str()` of `describe.cuh` returned."""
    return {name: _read(fields) for name, fields in json.loads(text).items()}


def _record(name: str, value: Any) -> dict[str, Any]:
    """What `describe.cuh` would write for this object."""
    import cutlass.cute as cute

    if isinstance(value, cute.TiledMma):
        return {
            "tile": [value.get_tile_size(mode) for mode in range(3)],
            "a": str(value.tv_layout_A_tiled),
            "b": str(value.tv_layout_B_tiled),
            "c": str(value.tv_layout_C_tiled),
        }
    if isinstance(value, cute.TiledCopy):
        return {
            "tile": [cute.size(mode) for mode in value.tiler_mn],
            "src": str(value.layout_src_tv_tiled),
            "dst": str(value.layout_dst_tv_tiled),
            "src_values": cute.size(value.layout_src_tv, mode=[1]),
            "dst_values": cute.size(value.layout_dst_tv, mode=[1]),
        }
    if isinstance(value, (cute.Layout, cute.ComposedLayout)):
        return {"layout": str(value)}
    raise TypeError(f"{name!r} is a {type(value).__name__}, not a TiledMma, TiledCopy or layout")


def _read(fields: dict[str, Any]) -> Layout | Mma | Copy:
    if "layout" in fields:
        return Layout.parse(fields["layout"])
    if "src" in fields:
        rows, columns = fields["tile"]
        return Copy(
            ThreadMap(Layout.parse(fields["src"]), (rows, columns), fields["src_values"]),
            ThreadMap(Layout.parse(fields["dst"]), (rows, columns), fields["dst_values"]),
        )
    m, n, k = fields["tile"]
    return Mma(
        ThreadMap(Layout.parse(fields["a"]), (m, k)),
        ThreadMap(Layout.parse(fields["b"]), (n, k)),
        ThreadMap(Layout.parse(fields["c"]), (m, n)),
    )
