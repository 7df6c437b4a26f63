"""Check and time transformers' `generate` on Llama-3-8B's shape, beside Inductor's bfloat16.

The weights are random. It needs a GPU with 80 GB, since four copies compile side by side.
"""

import argparse
import importlib.metadata
import importlib.util
import sys
from pathlib import Path

from cutegemm.bench.generate.results import Results, load, table, to_json
from cutegemm.bench.generate.workload import LLAMA_3_8B, OURS
from cutegemm.cli import CommandError
from cutegemm.cli.measuring import check_rounds_and_json, fail_if_gpu_required
from cutegemm.cli.outputs import write_output
from cutegemm.cli.terminal import show
from cutegemm.gpu import missing_gpu

ROUNDS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rounds", type=int, metavar="N", help=f"rounds of timing (default: {ROUNDS})")
    add("--json", type=Path, metavar="FILE", help="store the results")
    add("--force", action="store_true", help="overwrite that file")
    add("--show", type=Path, metavar="FILE", help="show stored results instead of measuring")


def run(arguments: argparse.Namespace) -> int:
    if arguments.show:
        if arguments.json or arguments.rounds is not None:
            raise CommandError("--show measures nothing, and takes no other flag")
        try:
            _show(load(arguments.show))
        except (OSError, ValueError) as error:
            raise CommandError(str(error)) from error
        return 0
    check_rounds_and_json(arguments)
    if reason := missing_gpu():
        fail_if_gpu_required(reason)
        show(f"{LLAMA_3_8B}.", f"Not run, checked, timed or stored: {reason}.")
        return 0
    if importlib.util.find_spec("transformers") is None:
        raise CommandError("the model comes from transformers: pip install 'transformers>=5'")

    from cutegemm.bench.generate.race import race
    from cutegemm.bench.machine import describe_environment

    print("Compiling from empty caches, which takes a minute or two.", file=sys.stderr)
    outcomes = race(LLAMA_3_8B, arguments.rounds or ROUNDS)
    version = {"transformers": importlib.metadata.version("transformers")}
    _show(results := Results(describe_environment() | version, str(LLAMA_3_8B), outcomes))
    if arguments.json:
        write_output(arguments.json, to_json(results).encode(), arguments.force)
    return int(any(outcomes[name].failure for name in OURS))


def _show(results: Results) -> None:
    show(", ".join(f"{name} {value}" for name, value in results.environment.items()))
    show(results.workload, table(results))
