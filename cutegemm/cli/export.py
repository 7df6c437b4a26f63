"""Build a C library of kernels, or an ONNX Runtime provider, that runs without Python.

It needs a C compiler, and no GPU. An operator is a name for its function, a colon, and words such
as `linear n=4096 k=1024 dtype=fp16 bias activation=gelu`. docs/deploy.md lists them.
"""

import argparse
import re
from pathlib import Path

from cutegemm.cli import CommandError
from cutegemm.cli.outputs import check_output, write_output
from cutegemm.cli.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, what = parser.add_argument, parser.add_mutually_exclusive_group(required=True).add_argument
    add("output", type=Path, metavar="FOLDER/NAME", help="writes libNAME.so and NAME.h there")
    what("--op", action="append", metavar="'NAME: WORDS'", help="an operator; repeatable")
    what(
        "--onnx", type=Path, metavar="FILE", help="build a provider for this model, with no header"
    )
    add("--rows", default="1:4096", metavar="FIRST:LAST", help="default: 1:4096")
    add("--batch", default="1:64", metavar="FIRST:LAST", help="of a convolution (default: 1:64)")
    add("--force", action="store_true", help="replace files that exist")


def run(arguments: argparse.Namespace) -> int:
    from cutegemm.export.table import CompilerError

    rows, batch = _sizes("--rows", arguments.rows), _sizes("--batch", arguments.batch)
    binary = arguments.output.parent / f"lib{arguments.output.name}.so"
    check_output(binary, arguments.force)
    try:
        (_provider if arguments.onnx else _library)(arguments, rows, batch, binary)
    except ValueError as error:
        raise CommandError(str(error)) from None
    except CompilerError as error:
        raise CommandError(str(error), status=1) from None
    return 0


def _sizes(option: str, text: str) -> range:
    ends = re.fullmatch(r"(?:([0-9]{1,9}):)?([0-9]{1,9})", text)
    if not ends or not 1 <= int(ends[1] or ends[2]) <= int(ends[2]):
        raise CommandError(f"{option} is {text}: give a rising range from 1 up, as in 1:4096")
    return range(int(ends[1] or ends[2]), int(ends[2]) + 1)


def _library(arguments: argparse.Namespace, rows: range, batch: range, binary: Path) -> None:
    from cutegemm.export.library import build_library
    from cutegemm.export.operators import Conv2d, parse
    from cutegemm.export.table import Entry
    from cutegemm.runtime.local import local_device

    header, entries = binary.with_name(f"{arguments.output.name}.h"), []
    check_output(header, arguments.force)
    for text in arguments.op:
        name, colon, words = text.partition(":")
        if not colon:
            raise CommandError(f"--op is {text!r}: begin with a name, as in 'up: linear n=64 k=64'")
        named = parse(words)
        entries.append(Entry(name.strip(), named, batch if isinstance(named, Conv2d) else rows))
    library = build_library(arguments.output.name, entries, device := local_device())
    show(f"Planned for an {device.name}. Kernels: {len(library.table.functions)}.")
    _write(binary, library.binary, arguments.force)
    write_output(header, library.header, arguments.force)


def _provider(arguments: argparse.Namespace, rows: range, batch: range, binary: Path) -> None:
    from cutegemm.export.provider import build_provider
    from cutegemm.runtime.local import local_device

    if rows[0] != 1 or batch[0] != 1:
        raise CommandError("a provider serves every size: let --rows and --batch begin with 1:")
    provider = build_provider(arguments.onnx, rows[-1], batch[-1], device := local_device())
    show(*(f"{count} × {words}" for words, count in provider.taken.items()))
    show(f"Planned for an {device.name}. Kernels: {len(provider.table.functions)}.")
    _write(binary, provider.binary, arguments.force)


def _write(binary: Path, content: bytes, force: bool) -> None:
    if force:  # writing into a library would crash the programs that have it loaded
        binary.unlink(missing_ok=True)
    write_output(binary, content, force)
