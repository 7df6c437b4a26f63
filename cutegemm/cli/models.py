"""Check, time and profile whole models beside eager PyTorch and torch.compile with Inductor.

The models are built from transformers' configurations, with random weights.
"""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import sys
from pathlib import Path

from cutegemm.bench.models import tables
from cutegemm.bench.models.results import Results, load, to_json
from cutegemm.bench.models.summary import we_failed
from cutegemm.bench.models.workloads import AUTOTUNED, COURSE, CURVE, WORKLOADS
from cutegemm.cli import CommandError
from cutegemm.cli.measuring import check_rounds_and_json, fail_if_gpu_required
from cutegemm.cli.outputs import write_output
from cutegemm.cli.terminal import show

ROUNDS = 15
_NAMES = (*WORKLOADS, CURVE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"{', '.join(_NAMES)} (default: all)")
    add("--rounds", type=int, metavar="N", help=f"rounds of timing (default: {ROUNDS})")
    add("--max-autotune", action="store_true", help="add Inductor's max-autotune mode as a peer")
    add("--kernels", action="store_true", help="list every contender's kernels and their times")
    add("--json", type=Path, metavar="FILE", help="store the results")
    add("--force", action="store_true", help="overwrite that file")
    add("--show", type=Path, metavar="FILE", help="show stored results instead of measuring")


def run(arguments: argparse.Namespace) -> int:
    for name in arguments.models:
        if name not in _NAMES:
            raise CommandError(f"there is no model {name!r}: choose from {', '.join(_NAMES)}")
    names = list(dict.fromkeys(arguments.models or _NAMES))
    if arguments.show:
        _show_stored(names, arguments)
        return 0
    check_rounds_and_json(arguments)

    from cutegemm.gpu import missing_gpu

    if reason := missing_gpu():
        fail_if_gpu_required(reason)
        _describe(names)
        show(f"Not run, checked or timed: {reason}.")
        if arguments.json:
            show(f"{arguments.json} was not written: there are no results.")
        return 0
    if importlib.util.find_spec("transformers") is None:
        raise CommandError("the models come from transformers: pip install 'transformers>=5'")

    from cutegemm.bench.machine import describe_environment

    version = importlib.metadata.version("transformers")
    results = Results(describe_environment() | {"transformers": version}, {}, {})
    show(tables.heading(results.environment))
    try:
        for name in names:
            _measure(name, results, arguments)
    finally:  # an interrupted run keeps the models that it has timed
        if arguments.json and (results.models or results.curves):
            write_output(arguments.json, to_json(results).encode(), arguments.force)
    return int(we_failed(results))


def _measure(name: str, results: Results, arguments: argparse.Namespace) -> None:
    from cutegemm.bench.models.course import measure_curves
    from cutegemm.bench.models.race import Race

    print(f"{name}: compiling, which takes minutes if the caches are empty.", file=sys.stderr)
    if name == CURVE:
        results.curves = measure_curves(COURSE)
        show(*tables.curve_report(results.curves))
        return
    workload = WORKLOADS[name]
    if arguments.max_autotune:
        workload = dataclasses.replace(workload, contenders=(*workload.contenders, AUTOTUNED))
    with Race(workload) as race:
        race.check()
        race.time(arguments.rounds or ROUNDS)
        results.models[name] = race.rows
        race.profile()
    show(*tables.model_report(name, race.rows, arguments.kernels))


def _show_stored(names: list[str], arguments: argparse.Namespace) -> None:
    if arguments.rounds is not None or arguments.max_autotune or arguments.json:
        raise CommandError("--show measures nothing, and takes only models' names and --kernels")
    try:
        results = load(arguments.show)
    except (OSError, ValueError) as error:
        raise CommandError(str(error)) from error
    stored = [*results.models, *([CURVE] if results.curves else [])]
    if absent := [name for name in arguments.models if name not in stored]:
        raise CommandError(f"{arguments.show} has no results for {', '.join(absent)}")
    show(tables.heading(results.environment))
    for name in names if arguments.models else stored:
        if name in results.models:
            show(*tables.model_report(name, results.models[name], arguments.kernels))
        else:
            show(*tables.curve_report(results.curves))


def _describe(names: list[str]) -> None:
    for name in names:
        if name == CURVE:
            show(f"{name}: {COURSE.steps} training steps of a small GPT-2 on text")
        else:
            show(f"{name}: " + "; ".join(case.name for case in WORKLOADS[name].cases))
