"""What a run of the attention suites measured, as a JSON file and as tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.table import Table
from rich.text import Text

from cutegemm.bench.attention.contenders import CUDNN, PAGED
from cutegemm.bench.attention.suites import Case
from cutegemm.bench.contest import verdicts
from cutegemm.bench.peers import OURS
from cutegemm.bench.reports import Reports, Results
from cutegemm.bench.results import Outcome, Rates
from cutegemm.bench.tables import new_table, number_cell, ratio_cell

VERSION = 1
BEST = "the best peer"


@dataclass(frozen=True)
class Row:
    case: Case
    outcomes: dict[str, Outcome]  # by contender

    def seconds(self, name: str) -> float | None:
        is_peer = name == BEST
        names = [x for x in self.outcomes if (x not in (OURS, PAGED) if is_peer else x == name)]
        return min(filter(None, (self.outcomes[x].seconds for x in names)), default=None)

    def speedup(self, name: str) -> float | None:
        ours, theirs = self.seconds(OURS), self.seconds(name)
        return theirs / ours if ours and theirs else None


def suite_report(name: str, rows: Sequence[Row], rates: Rates) -> Iterator[Table | Text]:
    names = list(dict.fromkeys(contender for row in rows for contender in row.outcomes))
    table = new_table(name, "batch×heads×length×width", "floor", *names, "to the best", "error")
    for row in rows:
        floor = max(row.case.flops / rates.flops, row.case.bytes / rates.bytes)
        times = (number_cell(x, ".1f", 1e6) for x in (floor, *map(row.seconds, names)))
        ours, theirs = (x and x.error for x in map(row.outcomes.get, (OURS, CUDNN)))
        error = number_cell(ours / theirs if ours and theirs else None, ".2f")
        table.add_row(str(row.case), *times, ratio_cell(row.speedup(BEST)), error)
    yield table
    yield from verdicts(rows, [*(x for x in names if x not in (OURS, PAGED)), BEST])


REPORTS = Reports("attention", VERSION, Results[Row], suite_report, CUDNN)
