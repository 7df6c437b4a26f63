"""The `cutegemm` command.

A subcommand is a module here, named in COMMANDS. The first line of its docstring is its help, and
it defines `add_arguments(parser)` and `run(arguments) -> int`, the exit status. It imports the
DSL only inside `run`, so that `doctor` works where that is broken.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

import cutegemm
from cutegemm.encoding import spell_in_ascii_where_needed

COMMANDS = ("demo", "bench", "explain", "tune", "layout", "doctor")
# The module that runs the suites whose names begin with each word.
SUITE_FAMILIES = {x: x for x in ("attention", "rows", "int4", "conv", "float32")} | {"loss": "rows"}


class CommandError(Exception):
    """A fault that the user can mend: it is shown as one message, with no traceback."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


def main(argv: Sequence[str] | None = None) -> int:
    spell_in_ascii_where_needed()
    parser = argparse.ArgumentParser(prog="cutegemm", description=cutegemm.__doc__)
    parser.add_argument("--version", action="version", version=cutegemm.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        about = module.__doc__ or ""
        command = commands.add_parser(name, help=about.partition("\n")[0], description=about)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    argv = list(sys.argv[1:] if argv is None else argv)
    # These benchmarks have flags of their own. In the later ones the word is also a suite's name.
    if argv[:2] in (["bench", "models"], ["bench", "generate"]):
        parser, argv = _benchmark_parser(argv[1]), argv[2:]
    elif argv[:1] == ["bench"] and (own := SUITE_FAMILIES.get("".join(argv[1:2]).split("-")[0])):
        parser, argv = _benchmark_parser(own), argv[1:]
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except CommandError as error:
        print(f"cutegemm {arguments.command}: {error}", file=sys.stderr)
        return error.status
    except ImportError as error:
        print(
            f"cutegemm {arguments.command} cannot load a dependency ({error.__cause__ or error}): "
            "`cutegemm doctor` says what is missing and how to get it",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        return 130


def _benchmark_parser(name: str) -> argparse.ArgumentParser:
    module = importlib.import_module(f"{__name__}.{name}")
    parser = argparse.ArgumentParser(f"cutegemm bench {name}", description=module.__doc__)
    module.add_arguments(parser)
    parser.set_defaults(command=f"bench {name}", run=module.run)
    return parser
