"""A note's command line: the options that all notes share, and its own flags."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass

from cutegemm.lab.kernel import HOPPER_ARCH
from cutegemm.lab.note import AnyNote, AnySpec


@dataclass(frozen=True)
class Options:
    specs: list[AnySpec]
    arch: str | None  # compile for this architecture, and run nothing
    timed: bool
    emulate: bool  # even if there is a GPU
    exact_shape: bool  # emulate the shape as it is, however long that takes
    listing: str | None  # "ptx" or "sass": print that, and run nothing


def parse_options(note: AnyNote, argv: Sequence[str] | None, prog: str | None = None) -> Options:
    parser = argparse.ArgumentParser(
        prog=prog,
        description="Compile this note's kernel, check it against torch and time it. "
        "With no GPU, check small cases in the emulator.",
        allow_abbrev=False,
    )
    for name, flag in note.flags.items():
        default = int(flag.default) if isinstance(flag.default, bool) else flag.default
        parser.add_argument(
            "--" + name.replace("_", "-"),
            type=type(default),
            choices=(0, 1) if isinstance(flag.default, bool) else flag.choices,
            help=f"{flag.help} (default: {'each in turn' if flag.each else default})".replace(
                "%", "%%"
            ),
        )
    numbers = range(1, len(note.cases) + 1)
    parser.add_argument("--case", type=int, choices=numbers, help="run this case alone")
    parser.add_argument(
        "--shape",
        type=int,
        nargs=len(note.cases[0].EXTENTS),
        metavar=tuple(name.upper() for name in note.cases[0].EXTENTS),
        help="run one case (--case, or the last) at this shape",
    )
    parser.add_argument("--arch", help="compile for an architecture, such as sm_80; run nothing")
    parser.add_argument("--no-time", action="store_true", help="check, but do not time")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--emulate", action="store_true", help="run on the CPU, even with a GPU")
    for name in ("ptx", "sass"):
        mode.add_argument(
            f"--{name}",
            dest="listing",
            action="store_const",
            const=name,
            help=f"print the kernel's {name.upper()}; run nothing",
        )
    args = parser.parse_args(argv)

    if args.emulate and args.arch:
        parser.error("--arch only compiles, and the emulator runs sm_90a: give one or the other")
    if args.arch is not None:
        if not re.fullmatch(r"sm_\d+[af]?", args.arch) or capability(args.arch) < 80:
            parser.error(f"--arch takes sm_80 or later, such as {HOPPER_ARCH}, not {args.arch!r}")
        if note.hopper and args.arch != HOPPER_ARCH:
            parser.error(f"this note's instructions exist on {HOPPER_ARCH} alone")
    chosen = {
        name: type(flag.default)(getattr(args, name))
        for name, flag in note.flags.items()
        if getattr(args, name) is not None
    }
    cases = [note.cases[args.case - 1]] if args.case else note.cases
    try:
        if args.shape:
            cases = [cases[-1].resized(*args.shape)]
        specs = [spec for case in cases for spec in note.specs(case, chosen)]
        specs = specs or [note.spec(cases[0], chosen)]  # the note left all out: this says why
        # A step may add tensors to its case, so this looks at the specs.
        if args.shape and any(spec.case.most_elements >= 2**31 for spec in specs):
            raise ValueError("the notes index with 32 bits: keep matrices below 2^31 elements")
    except ValueError as error:
        parser.error(str(error))
    exact_shape = args.emulate and args.shape is not None
    return Options(specs, args.arch, not args.no_time, args.emulate, exact_shape, args.listing)


def capability(arch: str) -> int:
    """90 for "sm_90a"."""
    return int(arch.removeprefix("sm_").rstrip("af"))
