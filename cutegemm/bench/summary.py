"""Ratios to the peers, for one row and for a suite."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cutegemm.bench.case import Case
from cutegemm.bench.peers import COMPILE, CUBLAS, OURS
from cutegemm.bench.results import Rates, Row

BEST_TORCH = "best torch"  # the faster of cuBLAS's eager forms and torch.compile


@dataclass(frozen=True)
class Summary:
    """Our speed as a multiple of one peer's, over the rows where both have a time."""

    count: int
    geometric_mean: float
    worst: float
    worst_case: Case


def by_kind(suites: Mapping[str, Sequence[Row]]) -> dict[str, list[Row]]:
    """The sets of rows that are summarised together: in a suite, each kind of case is apart."""
    parts: dict[str, list[Row]] = {}
    for name, rows in suites.items():
        for row in rows:
            parts.setdefault(f"{name}: {row.case.kind}" if row.case.kind else name, []).append(row)
    return parts


def rivals(rows: Sequence[Row]) -> list[str]:
    """The peers that took part, in order, with BEST_TORCH in torch.compile's place."""
    names = dict.fromkeys(name for row in rows for name in row.outcomes if name != OURS)
    return [BEST_TORCH if name == COMPILE and CUBLAS in names else name for name in names]


def rival_seconds(row: Row, rival: str) -> float | None:
    return row.seconds(CUBLAS, COMPILE) if rival == BEST_TORCH else row.seconds(rival)


def speedup(row: Row, rival: str) -> float | None:
    """Their time over ours: above 1, we are faster."""
    ours, theirs = row.seconds(OURS), rival_seconds(row, rival)
    return theirs / ours if ours and theirs else None


def error_ratio(row: Row) -> float | None:
    """Our error as a multiple of eager torch's."""
    ours, theirs = (row.outcomes.get(name) for name in (OURS, CUBLAS))
    if ours is None or theirs is None or ours.error is None or not theirs.error:
        return None
    return ours.error / theirs.error


def share_of_copy(row: Row, rates: Rates) -> float | None:
    """Our bandwidth over a device copy's. Each byte counts once, however often it is read."""
    seconds = row.seconds(OURS)
    return seconds and (row.case.input_bytes + row.case.output_bytes) / seconds / rates.bytes


def summarise(rows: Sequence[Row], rival: str) -> Summary | None:
    ratios = [(ratio, row.case) for row in rows if (ratio := speedup(row, rival))]
    if not ratios:
        return None
    worst, worst_case = min(ratios, key=lambda pair: pair[0])
    mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
    return Summary(len(ratios), mean, worst, worst_case)
