"""Results as tables for a terminal."""

import statistics
from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from cutegemm.bench.peers import COMPILE, CUBLAS, OURS
from cutegemm.bench.results import Rates, Results, Row
from cutegemm.bench.summary import (
    by_kind,
    error_ratio,
    rival_seconds,
    rivals,
    share_of_copy,
    speedup,
    summarise,
)

_TITLES = {CUBLAS: "cuBLAS", COMPILE: "torch.compile", "triton": "Triton"}
_NOTHING = "-"


def title(contender: str, rows: Sequence[Row] = ()) -> str:
    """Beyond plain 16-bit products, eager torch has kernels of its own as well as cuBLAS's."""
    if contender == CUBLAS and any(row.case.narrow or row.case.groups for row in rows):
        return "torch"
    return _TITLES.get(contender, contender)


def heading(results: Results) -> Text:
    lines = [", ".join(f"{name} {value}" for name, value in results.environment.items())]
    if rates := results.rates:
        lines.append(
            f"Floor: {rates.flops / 1e12:.0f} TFLOP/s or {rates.bytes / 1e12:.2f} TB/s. "
            "Times are in µs. A ratio above 1 means that cutegemm is faster. "
            "The error is ours as a multiple of eager torch's."
        )
    return Text("\n".join(lines) + "\n")


def suite_report(name: str, rows: Sequence[Row], rates: Rates | None) -> Iterator[Table | Text]:
    """A suite's table (of errors, if nothing was timed), its failures and its exact sums."""
    yield _time_table(name, rows, rates) if rates else _error_table(name, rows)
    for row in rows:
        for contender, outcome in row.outcomes.items():
            if outcome.failure:
                who = title(contender, [row])
                yield Text(f"{who} failed on {row.case}: {outcome.failure}", "red")
    if exact := sum(bool(outcome.exact) for row in rows for outcome in row.outcomes.values()):
        yield Text(f"On {exact} of these shapes, our int8 sums equal the integer product.\n")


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


def new_table(name: str, *headers: str) -> Table:
    table = Table(title=Text(name, "bold"), title_justify="left", box=box.SIMPLE_HEAD, padding=0)
    for index, header in enumerate(headers):
        table.add_column(Text(header), justify="right" if index else "left")
    return table


def number_cell(value: float | None, form: str, scale: float = 1) -> str:
    return _NOTHING if value is None else format(value * scale, form)


def _microseconds(seconds: float | None) -> str:
    return number_cell(seconds, ".2f" if seconds and seconds < 1e-4 else ".1f", 1e6)


def ratio_cell(ratio: float | None) -> Text:
    if ratio is None:
        return Text(_NOTHING)
    return Text(f"{ratio:.3f}x", "green" if ratio >= 1 else "yellow")


def _time_table(name: str, rows: Sequence[Row], rates: Rates) -> Table:
    peers = rivals(rows)
    versus = [header for peer in peers for header in (title(peer, rows), "ratio")]
    products = any(row.case.flops for row in rows)
    shape, speed = ("M×N×K", "TFLOP/s") if products else ("M×K", "of a copy")
    table = new_table(name, shape, "floor", OURS, "spread", speed, *versus, "error")
    for row in rows:
        seconds = row.seconds(OURS)
        cells: list[str | Text] = [str(row.case), _microseconds(rates.floor(row.case))]
        if seconds:
            teraflops, share = row.case.flops / seconds / 1e12, share_of_copy(row, rates)
            rate = f"{teraflops:.0f}" if products else f"{share:.1%}"
            cells += [_microseconds(seconds), number_cell(row.outcomes[OURS].spread, ".1%"), rate]
        else:
            cells += [Text("failed", "red"), _NOTHING, _NOTHING]
        for peer in peers:
            cells += [_microseconds(rival_seconds(row, peer)), ratio_cell(speedup(row, peer))]
        table.add_row(*cells, number_cell(error_ratio(row), ".2f"))
    return table


def _error_table(name: str, rows: Sequence[Row]) -> Table:
    contenders = list(dict.fromkeys(contender for row in rows for contender in row.outcomes))
    table = new_table(f"{name}: relative error", "M×N×K", *(title(c, rows) for c in contenders))
    for row in rows:
        cells = {
            contender: "failed" if outcome.failure else number_cell(outcome.error, ".2e")
            for contender, outcome in row.outcomes.items()
        }
        table.add_row(str(row.case), *(cells.get(contender, _NOTHING) for contender in contenders))
    return table


def _summary_table(results: Results) -> Table:
    headers = "suite", "against", "shapes", "geometric mean", "worst", "at", " largest error"
    table = new_table("summary", *headers)
    for name, rows in by_kind(results.suites).items():
        error = max(filter(None, map(error_ratio, rows)), default=None)
        for peer in rivals(rows):
            if summary := summarise(rows, peer):
                table.add_row(
                    Text(name),
                    Text(title(peer, rows)),
                    f"{summary.count} of {len(rows)}",
                    ratio_cell(summary.geometric_mean),
                    ratio_cell(summary.worst),
                    str(summary.worst_case),
                    number_cell(error, ".2f") if peer == CUBLAS else "",
                )
    return table


def _cost_table(rows: Sequence[Row]) -> Table:
    table = new_table(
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
            Text(title(contender, rows)),
            number_cell(statistics.median(hosts) if hosts else None, ".1f", 1e6),
            number_cell(error, ".2e"),
            *(number_cell(extra, ".4g", 1e-6) for extra in memory),
        )
    return table
