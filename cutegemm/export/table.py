"""Compiles entries' kernels, and builds the object file that launches them from C."""

import contextlib
import json
import os
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cutegemm.export import tapes
from cutegemm.export.recorder import Function, recorder_for
from cutegemm.export.tapes import CallOfSize, Span
from cutegemm.runtime.cache import fetch_kernels
from cutegemm.runtime.device import Device

NATIVE = Path(__file__).with_name("native")
MAX_SIZES = 2**16  # of an entry, each of which is planned


class Entry(NamedTuple):
    """An operator with all fixed but one size, which is usually its number of rows."""

    name: str
    call: CallOfSize
    sizes: range

    def pointers(self) -> list[str]:
        """Name the tensors of a call: its inputs, then its outputs."""
        call = self.call(self.sizes[-1])
        outs = (f"out{i or ''}" for i in range(len(call.outputs())))
        return [*(call.say(name) for name, _ in call.tensors()), *outs]


class Table(NamedTuple):
    entries: Sequence[Entry]
    spans: list[list[Span]]  # of each entry
    functions: list[Function]

    def workspace_bytes(self, index: int) -> int:
        return max(span.workspace_bytes for span in self.spans[index])


class CompilerError(RuntimeError):
    pass


def make_table(entries: Sequence[Entry], device: Device) -> Table:
    """Plan every size of every entry for `device`, and record its launches. No GPU is needed."""
    for name, call, sizes in entries:
        if not (0 < len(sizes) <= MAX_SIZES and sizes[0] > 0 and sizes.step == 1):
            raise ValueError(f"{name} has sizes {sizes}: give 1 to {MAX_SIZES} in a row, from 1 up")
        call(sizes[-1]).validate()
        with _naming(name):  # mostly it is found here, before anything is compiled
            tapes.check_launch(call(sizes[-1]), device)
    calls = [[entry.call(size) for size in entry.sizes] for entry in entries]
    specs = [[call.kernels(device) for call in each] for each in calls]
    distinct = [*dict.fromkeys(spec for each in specs for some in each for spec in some)]
    recorders = dict(zip(distinct, map(recorder_for, fetch_kernels(distinct)), strict=True))

    functions: dict[Function, int] = {}
    spans = []
    for entry, own_calls, own_specs in zip(entries, calls, specs, strict=True):
        records = (
            tapes.record(size, call, device, [recorders[x] for x in some], functions)
            for size, call, some in zip(entry.sizes, own_calls, own_specs, strict=True)
        )
        with _naming(entry.name):
            spans.append([*tapes.join(records)])
    return Table(entries, spans, [*functions])


@contextlib.contextmanager
def _naming(entry: str) -> Iterator[None]:
    try:
        yield
    except tapes.NeedsTorch as error:
        raise ValueError(f"in {entry} {error}: pad K to a multiple of 8") from None


def compile_table(table: Table, folder: Path) -> Path:
    """Write an object file into `folder`. It has the functions of native/runtime.h, hidden."""
    blob, places = bytearray(), dict[bytes, int]()

    def place(content: bytes, alignment: int = 4) -> str:
        if content not in places:
            blob.extend(bytes(-len(blob) % alignment))
            places[content] = len(blob)
            blob.extend(content)
        return f"(const void *)(cutegemm_blob + {places[content]})"

    def pairs(rows: object) -> str:
        array = np.asarray(rows, np.uint32)
        return f"{{{place(array.tobytes())}, {len(array)}}}"

    def function(kernel: Function) -> str:
        words = [0 if i in kernel.maps else -(-size // 4) for i, size in enumerate(kernel.sizes)]
        name, attributes = json.dumps(kernel.name), pairs([*kernel.attributes.items()])
        sizes = place(np.asarray(words, np.uint32).tobytes())
        return f"{{{place(kernel.cubin, 64)}, {name}, {attributes}, {sizes}, {len(words)}}}"

    def span(each: Span) -> str:
        (sloped,) = np.nonzero(each.slopes)
        slopes, tape = pairs(np.stack((sloped, each.slopes[sloped]), 1)), each.tape
        words = f"{place(tape.tobytes())}, {len(tape)}"
        return f"{{{each.first}, {each.last}, {words}, {slopes}, {pairs(each.addresses)}}}"

    def entry(index: int) -> str:
        each, spans = table.entries[index], table.spans[index]
        call, names = each.call(each.sizes[-1]), each.pointers()
        fields = [name for name, _ in call.tensors()]
        in_place = sum(1 << i for i, name in enumerate(fields) if name in call.may_be_out)
        after = tapes.extents(each.call(each.sizes[-1] + 1))
        steps = (str(b - a) for a, b in zip(tapes.extents(call), after, strict=True))
        parts = (
            f"{json.dumps(each.name)}, {len(fields)}, {len(names)}, {in_place}",
            f"(const char *const[]){{{', '.join(map(json.dumps, [*names, 'workspace']))}}}",
            f"(const size_t[]){{{', '.join(steps)}}}, {table.workspace_bytes(index)}",
            f"(const struct span[]){_braced([*map(span, spans)])}, {len(spans)}",
        )
        return _braced(parts)

    # Each list ends in an empty element, since C has no empty arrays.
    functions = _braced([*map(function, table.functions), "{0}"])
    entries = _braced([*map(entry, range(len(table.entries))), "{0}"])
    longest = max((len(x.tape) for spans in table.spans for x in spans), default=256)
    (folder / "table.bin").write_bytes(blob)
    (folder / "table.inc").write_text(
        f"enum {{ MAX_WORDS = {longest} }};\n"
        f"static struct function functions[] = {functions};\n"
        f"static const struct entry entries[] = {entries};\n"
    )
    run_compiler(folder, "CC", "-c", NATIVE / "runtime.c", "-o", "table.o")
    return folder / "table.o"


def _braced(items: Sequence[str]) -> str:
    return "{\n" + ",\n".join(items) + "}"


def run_compiler(folder: Path, variable: str, *arguments: object) -> None:
    """Run $CC or $CXX in `folder`."""
    default, standard = {"CC": ("cc", "c11"), "CXX": ("c++", "c++17")}[variable]
    options = [f"-std={standard}", "-O2", "-fPIC", "-fvisibility=hidden", "-I.", f"-I{NATIVE}"]
    command = [*shlex.split(os.environ.get(variable) or default), *options, *map(str, arguments)]
    try:
        subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise CompilerError(f"there is no {command[0]}: install it, or set {variable}") from None
    except subprocess.CalledProcessError as error:
        raise CompilerError(f"{command[0]} failed:\n{error.stderr}") from None
