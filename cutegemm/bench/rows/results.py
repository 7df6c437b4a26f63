"""What a run of the suites of rows and of the loss measured, as a JSON file and as tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.table import Table
from rich.text import Text

from cutegemm.bench.contest import verdicts
from cutegemm.bench.peers import OURS
from cutegemm.bench.reports import Reports, Results
from cutegemm.bench.results import Outcome, Rates
from cutegemm.bench.rows.contenders import INDUCTOR
from cutegemm.bench.rows.suites import Case
from cutegemm.bench.tables import new_table, number_cell, ratio_cell

VERSION = 1


@dataclass(frozen=True)
class Row:
    case: Case
    outcomes: dict[str, Outcome]  # by contender

    def figure(self, name: str, field: str) -> float | None:
        return getattr(self.outcomes.get(name), field, None)

    def ratio(self, field: str, above: str, below: str) -> float | None:
        numerator, denominator = self.figure(above, field), self.figure(below, field)
        return numerator / denominator if numerator and denominator else None

    def speedup(self, name: str) -> float | None:
        return self.ratio("seconds", name, OURS)


def suite_report(name: str, rows: Sequence[Row], rates: Rates) -> Iterator[Table | Text]:
    names = list(dict.fromkeys(contender for row in rows for contender in row.outcomes))
    is_loss = any(row.case.vocabulary for row in rows)
    shape = "tokens×vocabulary×width" if is_loss else "rows×width"
    table = new_table(name, shape, "floor", *names, "to Inductor", "error")
    for row in (row for row in rows if row.case.timed):
        floor = max(row.case.flops / rates.flops, row.case.bytes / rates.bytes)
        times = (
            number_cell(x, ".1f", 1e6) for x in (floor, *(row.figure(x, "seconds") for x in names))
        )
        error = number_cell(row.ratio("error", OURS, INDUCTOR), ".2f")
        table.add_row(str(row.case), *times, ratio_cell(row.speedup(INDUCTOR)), error)
    yield table
    if is_loss:
        table = new_table("peak memory in MiB", shape, *names, "of Inductor's")
        for row in rows:
            peaks = (number_cell(row.figure(x, "extra_bytes"), ".0f", 2**-20) for x in names)
            share = number_cell(row.ratio("extra_bytes", OURS, INDUCTOR), ".2f")
            table.add_row(str(row.case), *peaks, share)
        yield table
    yield from verdicts(rows, [x for x in names if x != OURS])


REPORTS = Reports("rows", VERSION, Results[Row], suite_report, INDUCTOR)
