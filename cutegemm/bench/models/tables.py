"""Results as tables for a terminal."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from rich.table import Table
from rich.text import Text

from cutegemm.bench.models import summary
from cutegemm.bench.models.kernels import ATTENTION, CUBLAS, KINDS, OTHER, TRITON_GEMM
from cutegemm.bench.models.results import Curve, Outcome, Row
from cutegemm.bench.models.workloads import AUTOTUNED, EAGER, FLOAT32, IN_FP8, INDUCTOR, OURS
from cutegemm.bench.tables import new_table, number_cell, ratio_cell

FIRST_LAUNCHES = 8  # of a GEMM: two layers' worth, in a transformer


def heading(environment: Mapping[str, str]) -> Text:
    return Text(
        ", ".join(f"{name} {value}" for name, value in environment.items())
        + "\nTimes are in ms a step. A ratio above 1 means that the row's contender is faster. "
        "The error is against float32, and then a multiple of eager's, or of imitated FP8's.\n"
    )


def model_report(name: str, rows: Sequence[Row], kernels: bool = False) -> Iterator[Table | Text]:
    yield _time_table(name, rows)
    if any(outcome.kernels for row in rows for outcome in row.outcomes.values()):
        yield _profile_table(name, rows)
    for row in rows:
        for contender, outcome in row.outcomes.items():
            if outcome.failure:
                yield Text(f"{contender} failed on {name}, {row.case}: {outcome.failure}", "red")
            if kernels and outcome.kernels:
                yield _kernel_table(f"{name}, {row.case}: {contender}", outcome)
            elif contender in (OURS, *IN_FP8):
                for kernel in outcome.kernels or ():
                    if kernel.kind == CUBLAS:
                        left = f"{kernel.launches} × {kernel.name}, {_ms(kernel.seconds)} ms"
                        yield Text(f"{contender} leaves to cuBLAS on {row.case}: {left}")


def curve_report(curves: Mapping[str, Curve]) -> Iterator[Table | Text]:
    means = {name: summary.window_means(curve.losses) for name, curve in curves.items()}
    table = new_table("curve: the mean loss", "from step", *curves)
    for window in range(max(map(len, means.values()))):
        losses = (each[window] if window < len(each) else None for each in means.values())
        table.add_row(str(window * summary.WINDOW + 1), *(number_cell(x, ".4f") for x in losses))
    yield table
    for name, curve in curves.items():
        if curve.failure:
            yield Text(f"{name} failed on the curve: {curve.failure}", "red")
    for name in summary.judged(curves):
        ours, exact = (
            number_cell(summary.gap_from_eager(curves, each), ".2%") for each in (name, FLOAT32)
        )
        follows = summary.follows_eager(curves, name)
        yield Text(
            f"{name} {'follows' if follows else 'does not follow'} eager's curve: the largest gap "
            f"is {ours}, and {summary.ALLOWED_GAPS[name]:.1%} is allowed. Float32's is {exact}.",
            "" if follows else "red",
        )


def _ms(seconds: float | None) -> str:
    return number_cell(seconds, ".3f", 1e3)


def _each(rows: Sequence[Row]) -> Iterator[tuple[Row, list[Text], str, Outcome]]:
    """Every outcome, with the two cells that name it."""
    for row in rows:
        for index, (name, outcome) in enumerate(row.outcomes.items()):
            yield row, [Text("" if index else row.case), Text(name)], name, outcome


def _time_table(model: str, rows: Sequence[Row]) -> Table:
    contenders = dict.fromkeys(name for row in rows for name in row.outcomes)
    peers = [name for name in (EAGER, INDUCTOR, AUTOTUNED) if name in contenders]
    versus = [f"over\n{peer}" for peer in peers]
    table = new_table(model, "", "", "ms", "spread", *versus, "error", "worst\nratio", "peak\nGiB")
    for row, names, name, outcome in _each(rows):
        table.add_row(
            *names,
            _ms(outcome.seconds) if outcome.seconds else Text("failed", "red"),
            number_cell(outcome.spread, ".1%"),
            *(
                ratio_cell(None if peer == name else summary.speedup(row, name, peer))
                for peer in peers
            ),
            number_cell((outcome.errors or {}).get("output"), ".2e"),
            number_cell(summary.error_ratio(outcome), ".2f"),
            number_cell(outcome.peak_bytes, ".3f", 2**-30),
        )
    ratios = [[summary.speedup(row, OURS, peer) or 0 for row in rows] for peer in peers]
    if len(rows) > 1:
        means = (statistics.geometric_mean(each) if all(each) else None for each in ratios)
        table.add_row("geometric mean", OURS, "", "", *map(ratio_cell, means))
    return table


def _profile_table(model: str, rows: Sequence[Row]) -> Table:
    autotuned = any(AUTOTUNED in row.outcomes for row in rows)
    kinds = [kind for kind in KINDS if autotuned or kind != TRITON_GEMM]
    table = new_table(f"{model}: ms in kernels", "", "", *kinds, "launches", "with free\nGEMMs")
    for _, names, _, outcome in _each(rows):
        others = summary.kernel_seconds(outcome, ATTENTION, OTHER)
        table.add_row(
            *names,
            *(_ms(summary.kernel_seconds(outcome, kind) or None) for kind in kinds),
            number_cell(sum(kernel.launches for kernel in outcome.kernels or ()) or None, "d"),
            f"{summary.kernel_seconds(outcome, *KINDS) / others:.2f}x" if others else "-",
        )
    return table


def _kernel_table(title: str, outcome: Outcome) -> Table:
    table = new_table(title, "kernel", "kind", "launches", "ms", "first launches, µs")
    for kernel in outcome.kernels or ():
        first = " ".join(f"{1e6 * seconds:.1f}" for seconds in (kernel.each or [])[:FIRST_LAUNCHES])
        table.add_row(
            Text(kernel.name), Text(kernel.kind), str(kernel.launches), _ms(kernel.seconds), first
        )
    return table
