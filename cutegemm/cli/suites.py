"""The flags and the course of a benchmark that has suites and a results file of its own."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cutegemm.bench.machine import describe_environment, measure_rates
from cutegemm.bench.measure import ROUNDS
from cutegemm.bench.reports import Reports, Results
from cutegemm.cli import CommandError
from cutegemm.cli.measuring import check_rounds_and_json, fail_if_gpu_required
from cutegemm.cli.outputs import write_output
from cutegemm.cli.terminal import progress, show
from cutegemm.gpu import missing_gpu


@dataclass(frozen=True)
class Benchmark:
    suites: Mapping[str, Sequence[Any]]
    reports: Reports
    measure: Callable[[Any, int], Any]  # a case's row of results, given the rounds
    describe: Callable[[Any], str]  # a case's plan, for a machine with no Hopper GPU
    ours: tuple[str, ...]  # the contenders whose failure makes the exit status 1

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("suites", nargs="+", metavar="SUITE", choices=self.suites, help=", ".join(self.suites))
        add("--rounds", type=int, metavar="N", help=f"rounds of timing (default: {ROUNDS})")
        add("--json", type=Path, metavar="FILE", help="store the results")
        add("--force", action="store_true", help="overwrite that file")
        add("--show", type=Path, metavar="FILE", help="show stored results instead of measuring")

    def run(self, arguments: argparse.Namespace) -> int:
        if arguments.show:
            return self._show_stored(arguments)
        check_rounds_and_json(arguments)
        suites = {name: self.suites[name] for name in arguments.suites}
        if reason := missing_gpu():
            fail_if_gpu_required(reason)
            for name, cases in suites.items():
                show(name, *(f"  {case}: {self.describe(case)}" for case in cases), "")
            show(f"Not run, checked, timed or stored: {reason}.")
            return 0

        results: Results = Results(describe_environment(), measure_rates(), {})
        show(self.reports.heading(results))
        try:
            for name, cases in suites.items():
                rows = results.suites[name] = []
                with progress(len(cases)) as begin:
                    for case in cases:
                        begin(f"{name} {case}")
                        rows.append(self.measure(case, arguments.rounds or ROUNDS))
                show(*self.reports.suite_report(name, rows, results.rates))
        finally:  # an interrupted run keeps what it has measured
            if arguments.json and any(results.suites.values()):
                write_output(
                    arguments.json, self.reports.to_json(results).encode(), arguments.force
                )
        outcomes = (
            x for rows in results.suites.values() for row in rows for x in row.outcomes.items()
        )
        return int(any(outcome.failure for name, outcome in outcomes if name in self.ours))

    def _show_stored(self, arguments: argparse.Namespace) -> int:
        if arguments.json or arguments.rounds is not None:
            raise CommandError(
                "--json and --rounds cannot be used with --show, which measures nothing"
            )
        try:
            results = self.reports.load(arguments.show)
        except (OSError, ValueError) as error:
            raise CommandError(str(error)) from error
        if missing := [name for name in arguments.suites if name not in results.suites]:
            raise CommandError(f"{arguments.show} has no results for {', '.join(missing)}")
        show(self.reports.heading(results))
        for name in arguments.suites:
            show(*self.reports.suite_report(name, results.suites[name], results.rates))
        return 0
