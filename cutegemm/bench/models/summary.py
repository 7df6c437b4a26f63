"""The figures that are derived from stored results: ratios, shares and the verdict on a curve."""

import statistics
from collections.abc import Mapping, Sequence

from cutegemm.bench.models.results import Curve, Outcome, Results, Row
from cutegemm.bench.models.workloads import EAGER, FP8_TRAINING, IN_FP8, OURS

WINDOW = 10  # steps whose losses are averaged
ALLOWED_GAPS = {OURS: 0.002, **dict.fromkeys(FP8_TRAINING, 0.01)}


def speedup(row: Row, contender: str, over: str) -> float | None:
    ours, theirs = (row.outcomes.get(name, Outcome()).seconds for name in (contender, over))
    return theirs / ours if ours and theirs else None


def error_ratio(outcome: Outcome) -> float | None:
    """The largest of the errors, as a multiple of its yardstick."""
    errors, yardstick = outcome.errors or {}, outcome.yardstick or {}
    ratios = (error / yardstick[name] for name, error in errors.items() if yardstick.get(name))
    return max(ratios, default=None)


def kernel_seconds(outcome: Outcome, *kinds: str) -> float:
    return sum(kernel.seconds for kernel in outcome.kernels or () if kernel.kind in kinds)


def window_means(losses: Sequence[float]) -> list[float]:
    return [statistics.fmean(losses[i : i + WINDOW]) for i in range(0, len(losses), WINDOW)]


def gap_from_eager(curves: Mapping[str, Curve], contender: str) -> float | None:
    """The largest relative difference of a window's mean loss. None if either run broke off."""
    ours, eager = (curves.get(name, Curve([])).losses for name in (contender, EAGER))
    if not ours or len(ours) != len(eager) or not all(eager):
        return None
    pairs = zip(window_means(ours), window_means(eager), strict=True)
    return max(abs(found / expected - 1) for found, expected in pairs)


def follows_eager(curves: Mapping[str, Curve], name: str = OURS) -> bool:
    gap = gap_from_eager(curves, name)
    return gap is not None and gap <= ALLOWED_GAPS[name] and not curves[name].failure


def judged(curves: Mapping[str, Curve]) -> list[str]:
    """Name the contenders that have to follow eager. A stored run may have no curve in FP8."""
    return [name for name in ALLOWED_GAPS if name in curves or (curves and name == OURS)]


def we_failed(results: Results) -> bool:
    """A peer's failure does not count, and neither does being slower."""
    return not all(follows_eager(results.curves, x) for x in judged(results.curves)) or any(
        outcome.failure
        for rows in results.models.values()
        for row in rows
        for name, outcome in row.outcomes.items()
        if name in (OURS, *IN_FP8)
    )
