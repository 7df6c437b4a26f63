"""What the benchmarks of the operators beside the GEMM share: checking, timing, summing up."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from rich.table import Table
from rich.text import Text
from torch import Tensor

from cutegemm.bench.measure import release_dead_graphs
from cutegemm.bench.peers import OURS
from cutegemm.bench.results import Outcome
from cutegemm.bench.tables import new_table, number_cell, ratio_cell
from cutegemm.bench.timer import time_on_device

Case = TypeVar("Case")
Call = Callable[[], tuple[Tensor, ...]]  # the results, and any gradients

MOST_ERROR = torch.finfo(torch.bfloat16).eps  # twice the worst of one rounding


@dataclasses.dataclass(frozen=True)
class Row(Generic[Case]):
    case: Case
    outcomes: dict[str, Outcome]  # by contender

    def seconds(self, name: str) -> float | None:
        return self.outcomes[name].seconds if name in self.outcomes else None

    def speedup(self, name: str) -> float | None:
        ours, theirs = self.seconds(OURS), self.seconds(name)
        return theirs / ours if ours and theirs else None


def failed(name: str, error: Exception) -> Outcome:
    reason = str(error).strip().partition("\n")[0]
    return Outcome(name, failure=f"{type(error).__name__}: {reason}")


def check(name: str, call: Call, exact: Sequence[Tensor], sample: Callable) -> Outcome:
    """Compare a `sample` of each of the call's outputs with the exact one."""
    try:
        # The allocator hands these blocks to the second call, which must not pass on their values.
        for spoiled in call():
            spoiled.fill_(torch.nan)
        del spoiled
        outputs = call()
    except Exception as error:  # each library has its own exceptions for what it cannot do
        return failed(name, error)
    pairs = zip(outputs, exact, strict=True)
    worst = max(float((sample(x) - y).norm() / y.norm()) for x, y in pairs)
    if not (worst < MOST_ERROR and all(x.isfinite().all() for x in outputs)):
        return Outcome(name, failure=f"wrong result: its relative error is {worst:.1e}")
    return Outcome(name, error=worst)


def with_times(
    outcomes: Mapping[str, Outcome], ways: Mapping[str, Callable], copies: Sequence, rounds: int
) -> dict[str, Outcome]:
    """Time the ways that have not failed. Given a copy of the operands, a way returns its call."""
    release_dead_graphs()
    correct = (name for name in ways if outcomes[name].failure is None)
    timings = time_on_device({name: [*map(ways[name], copies)] for name in correct}, rounds)
    return dict(outcomes) | {
        name: dataclasses.replace(outcomes[name], **dataclasses.asdict(timing))
        for name, timing in timings.items()
    }


def speed_report(
    name: str,
    heading: str,
    rows: Sequence[Row],
    floors: Sequence[float],
    rival: str,
    errors: bool = False,
) -> Iterator[Table | Text]:
    """Show each case's floor and times, and ours beside a rival's. `heading` names a case."""
    names = list(dict.fromkeys(contender for row in rows for contender in row.outcomes))
    table = new_table(name, heading, "floor", *names, f"to {rival.split()[0]}", *["error"] * errors)
    for row, floor in zip(rows, floors, strict=True):
        times = (number_cell(x, ".1f", 1e6) for x in (floor, *map(row.seconds, names)))
        ours, theirs = (row.outcomes[each].error for each in (OURS, rival))
        error = number_cell(ours / theirs if ours and theirs else None, ".2f")
        table.add_row(str(row.case), *times, ratio_cell(row.speedup(rival)), *[error] * errors)
    yield table
    yield from verdicts(rows, names[1:])


def verdicts(rows: Sequence[Any], rivals: Sequence[str]) -> Iterator[Text]:
    """Sum up a suite against each rival, and list its failures."""
    for rival in rivals:
        if ratios := list(filter(None, (row.speedup(rival) for row in rows))):
            mean = statistics.geometric_mean(ratios)
            yield Text(
                f"Against {rival}: {mean:.3f}x in the geometric mean, {min(ratios):.3f}x at worst"
            )
    for row in rows:
        for contender, outcome in row.outcomes.items():
            if outcome.failure:
                yield Text(f"{contender} failed on {row.case}: {outcome.failure}", "red")
    yield Text("")
