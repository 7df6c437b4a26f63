"""Results as tables for a terminal."""

import statistics
from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from cutegemm.bench.peers import COMPILE, CUBLAS, OURS
from cutegemm.bench.results import Rates, Results, Row
from cutegemm.bench.summary import (
    error_ratio,
    rival_seconds,
    rivals,
    speedup,
    summarise,
)

_TITLES = {CUBLAS: "cuBLAS", COMPILE: "torch.compile", "triton": "Triton"}
_NOTHING = "-"


def title(contender: str) -> str:
    return _TITLES.get(contender, contender)


def heading(results: Results) -> Text:
    lines = [", ".join(f"{name} {value}" for name, value in results.environment.items())]
    if rates := results.rates:
        lines.append(
            f"Floor: {rates.flops / 1e12:.0f} TFLOP/s or {rates.bytes / 1e12:.2f} TB/s. "
            "Times are in µs. A ratio above 1 means that cutegemm is faster. "
            "The error is ours as a multiple of cuBLAS's."
        )
    return Text("\n".join(lines) + "\n")


def suite_report(name: str, rows: Sequence[Row], rates: Rates | None) -> Iterator[Table | Text]:
    """A suite's table (of errors, if nothing was timed), and a line for each failure."""
    yield _time_table(name, rows, rates) if rates else _error_table(name, rows)
    for row in rows:
        for contender, outcome in row.outcomes.items():
            if outcome.failure:
                yield Text(f"{title(contender)} failed on {row.case}: {outcome.failure}", "red")


def closing_report(results: Results) -> Iterator[Table | Text]:
    """The geometric means and worst shapes, and what a call costs besides its time on the GPU."""
    if results.rates:
        yield _summary_table(results)
        yield _cost_table([row for rows in results.suites.values() for row in rows])
    if first := results.first_call:
        yield Text(
            f"First call of a process, on {first.case}: {first.compiled_seconds:.2f} s with an "
            f"empty cache, {first.loaded_seconds:.3f} s from disk."
        )


def _table(name: str, *headers: str) -> Table:
    table = Table(title=Text(name, "bold"), title_justify="left", box=box.SIMPLE_HEAD, padding=0)
    for index, header in enumerate(headers):
        table.add_column(Text(header), justify="right" if index else "left")
    return table


def _number(value: float | None, form: str, scale: float = 1) -> str:
    return _NOTHING if value is None else format(value * scale, form)


def _microseconds(seconds: float | None) -> str:
    return _number(seconds, ".2f" if seconds and seconds < 1e-4 else ".1f", 1e6)


def _ratio(ratio: float | None) -> Text:
    if ratio is None:
        return Text(_NOTHING)
    return Text(f"{ratio:.3f}x", "green" if ratio >= 1 else "yellow")


def _time_table(name: str, rows: Sequence[Row], rates: Rates) -> Table:
    peers = rivals(rows)
    versus = [header for peer in peers for header in (title(peer), "ratio")]
    table = _table(name, "M×N×K", "floor", OURS, "spread", "TFLOP/s", *versus, "error")
    for row in rows:
        seconds = row.seconds(OURS)
        cells: list[str | Text] = [str(row.case), _microseconds(rates.floor(row.case))]
        if seconds:
            rate = f"{row.case.flops / seconds / 1e12:.0f}"
            cells += [_microseconds(seconds), _number(row.outcomes[OURS].spread, ".1%"), rate]
        else:
            cells += [Text("failed", "red"), _NOTHING, _NOTHING]
        for peer in peers:
            cells += [_microseconds(rival_seconds(row, peer)), _ratio(speedup(row, peer))]
        table.add_row(*cells, _number(error_ratio(row), ".2f"))
    return table


def _error_table(name: str, rows: Sequence[Row]) -> Table:
    contenders = list(dict.fromkeys(contender for row in rows for contender in row.outcomes))
    table = _table(f"{name}: relative error", "M×N×K", *map(title, contenders))
    for row in rows:
        cells = {
            contender: "failed" if outcome.failure else _number(outcome.error, ".2e")
            for contender, outcome in row.outcomes.items()
        }
        table.add_row(str(row.case), *(cells.get(contender, _NOTHING) for contender in contenders))
    return table


def _summary_table(results: Results) -> Table:
    table = _table("summary", "suite", "against", "shapes", "geometric mean", "worst", "at")
    for name, rows in results.suites.items():
        for peer in rivals(rows):
            if summary := summarise(rows, peer):
                table.add_row(
                    Text(name),
                    Text(title(peer)),
                    f"{summary.count} of {len(rows)}",
                    _ratio(summary.geometric_mean),
                    _ratio(summary.worst),
                    str(summary.worst_case),
                )
    return table


def _cost_table(rows: Sequence[Row]) -> Table:
    table = _table(
        "a call's other costs",
        "",
        "host µs,\nmedian",
        " relative error,\nlargest",
        " MB beyond the output,\nlargest if aligned",
        "\nif not",
    )
    for contender in dict.fromkeys(contender for row in rows for contender in row.outcomes):
        timed = [(row.case, row.outcomes[contender]) for row in rows if row.seconds(contender)]
        hosts = [outcome.host_seconds for _, outcome in timed if outcome.host_seconds]
        error = max((outcome.error or 0 for _, outcome in timed), default=None)
        memory = (
            max((o.extra_bytes or 0 for case, o in timed if case.aligned == aligned), default=None)
            for aligned in (True, False)
        )
        table.add_row(
            Text(title(contender)),
            _number(statistics.median(hosts) if hosts else None, ".1f", 1e6),
            _number(error, ".2e"),
            *(_number(extra, ".4g", 1e-6) for extra in memory),
        )
    return table
