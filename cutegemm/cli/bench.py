"""Check and time cutegemm beside cuBLAS and other peers.

With no Hopper GPU, show each shape's plan and its compiled kernel instead.
`cutegemm bench models` times whole models, and `bench attention`, `rows`, `loss`, `int4`, `conv`
and `float32` time the other operators. Each has flags of its own.
"""

import argparse
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from cutegemm.bench import peers, tables
from cutegemm.bench.case import Case
from cutegemm.bench.results import Results, load, to_json
from cutegemm.bench.suites import DEFAULT_SUITES, SUITES
from cutegemm.cli import CommandError
from cutegemm.cli.case_options import CASE_OPTIONS, add_case_options, make_case
from cutegemm.cli.outputs import check_output, write_output
from cutegemm.cli.terminal import progress, show

Suites = Mapping[str, Sequence[Case]]

_RUN_OPTIONS = ("suites", "shape", "peers", "rounds", "check_only", "first_call", "json")
_IMAGES = (".svg", ".png", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all but random)")
    add(
        "--peers",
        metavar="A,B",
        help=f"of {', '.join(peers.PEERS)} (default: those installed, but triton)",
    )
    add("--rounds", type=int, metavar="N", help="rounds of timing (default: 15)")
    add("--check-only", action="store_true", help="compile and check, but time nothing")
    add("--first-call", action="store_true", help="also time the first call of a new process")

    own = parser.add_argument_group("your own shapes")
    own.add_argument(
        "--shape", nargs=3, type=int, action="append", metavar=("M", "N", "K"), help="repeatable"
    )
    add_case_options(own)

    add = parser.add_argument_group("files").add_argument
    add("--json", type=Path, metavar="FILE", help="store the results")
    add("--plot", type=Path, metavar="FILE", help=f"draw them ({', '.join(_IMAGES)})")
    add("--force", action="store_true", help="overwrite those files")
    add("--show", type=Path, metavar="FILE", help="show stored results instead of measuring")


def run(arguments: argparse.Namespace) -> int:
    _check_files(arguments)
    if arguments.show:
        _show_stored(arguments)
        return 0
    suites, chosen = _choose_suites(arguments), _choose_peers(arguments.peers)
    if arguments.rounds is not None and arguments.rounds < 1:
        raise CommandError(f"--rounds must be at least 1, not {arguments.rounds}")
    if arguments.check_only:
        _refuse(arguments, ("rounds", "first_call", "plot"), "with --check-only")

    from cutegemm.gpu import missing_gpu

    if reason := missing_gpu():
        from cutegemm.cli.no_gpu import explain_instead

        explain_instead(suites, reason)
        for path in filter(None, (arguments.json, arguments.plot)):
            show(f"{path} was not written: there are no results.")
        return 0

    from cutegemm.bench.machine import describe_environment, measure_rates

    results = Results(describe_environment(), None if arguments.check_only else measure_rates(), {})
    show(tables.heading(results))
    try:
        _measure(results, suites, chosen, arguments)
    finally:  # an interrupted run keeps what it has measured
        if arguments.json and any(results.suites.values()):
            write_output(arguments.json, to_json(results).encode(), arguments.force)
    show(*tables.closing_report(results))
    _plot(results, arguments)
    rows = (row for rows in results.suites.values() for row in rows)
    return int(any(row.outcomes[peers.OURS].failure for row in rows))


def _measure(
    results: Results, suites: Suites, chosen: Sequence[str], arguments: argparse.Namespace
) -> None:
    import torch

    from cutegemm.bench.first_call import measure_first_call
    from cutegemm.bench.measure import ROUNDS, measure

    all_cases = [case for cases in suites.values() for case in cases]
    contenders = {name: peers.load_contender(name) for name in (peers.OURS, *chosen)}
    if "quack" in chosen:
        from cutegemm.bench.peers.quack import compile_ahead

        print("Loading or compiling quack's kernels.", file=sys.stderr)
        compile_ahead(all_cases)
    rounds = 0 if arguments.check_only else arguments.rounds or ROUNDS
    for name, cases in suites.items():
        rows = results.suites[name] = []
        with progress(len(cases)) as begin:
            for case in cases:
                begin(f"{name} {case}")
                try:
                    rows.append(measure(case, contenders, rounds))
                except torch.OutOfMemoryError as error:
                    raise CommandError(f"{case} does not fit in the GPU's memory", 1) from error
        show(*tables.suite_report(name, rows, results.rates))
    if arguments.first_call:
        print("Timing the first call in two new processes.", file=sys.stderr)
        results.first_call = measure_first_call(all_cases[0])


def _show_stored(arguments: argparse.Namespace) -> None:
    _refuse(arguments, (*_RUN_OPTIONS, *CASE_OPTIONS), "with --show, which measures nothing")
    try:
        results = load(arguments.show)
    except (OSError, ValueError) as error:
        raise CommandError(str(error)) from error
    show(tables.heading(results))
    for name, rows in results.suites.items():
        show(*tables.suite_report(name, rows, results.rates))
    show(*tables.closing_report(results))
    _plot(results, arguments)


def _refuse(arguments: argparse.Namespace, options: Sequence[str], when: str) -> None:
    for option in options:
        if getattr(arguments, option):
            flag = "a suite" if option == "suites" else "--" + option.replace("_", "-")
            raise CommandError(f"{flag} cannot be used {when}")


def _choose_suites(arguments: argparse.Namespace) -> Suites:
    for name in arguments.suites:
        if name == "models" or name.startswith("attention"):
            raise CommandError(f"{name} runs alone: give `cutegemm bench {name}`, then its flags")
        if name not in SUITES:
            raise CommandError(f"there is no suite {name!r}: choose from {', '.join(SUITES)}")
    if not arguments.shape:
        _refuse(arguments, CASE_OPTIONS, "without --shape: a suite's cases are fixed")
        return {name: SUITES[name] for name in arguments.suites or DEFAULT_SUITES}
    own = [make_case(m, n, k, arguments) for m, n, k in arguments.shape]
    return {name: SUITES[name] for name in arguments.suites} | {"custom": own}


def _choose_peers(listed: str | None) -> list[str]:
    if listed is None:
        return peers.default_peers()
    names = [name.strip() for name in listed.split(",")]
    for name in names:
        if name not in peers.PEERS:
            raise CommandError(f"there is no peer {name!r}: choose from {', '.join(peers.PEERS)}")
        if reason := peers.missing_peer(name):
            raise CommandError(reason)
    return [name for name in peers.PEERS if name in names]


def _check_files(arguments: argparse.Namespace) -> None:
    outputs = [path for path in (arguments.json, arguments.plot) if path]
    named = [path.resolve() for path in (*outputs, arguments.show) if path]
    if len(set(named)) < len(named):
        raise CommandError("--json, --plot and --show need different files")
    for path in outputs:
        check_output(path, arguments.force)
    if arguments.plot and arguments.plot.suffix.lower() not in _IMAGES:
        raise CommandError(f"--plot takes a name that ends in one of {', '.join(_IMAGES)}")
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        raise CommandError("--plot needs matplotlib: pip install matplotlib")


def _plot(results: Results, arguments: argparse.Namespace) -> None:
    if arguments.plot:
        from cutegemm.bench.plot import render

        try:
            image = render(results, arguments.plot.suffix.lower()[1:])
        except ValueError as error:
            raise CommandError(str(error), status=1) from error
        write_output(arguments.plot, image, arguments.force)
