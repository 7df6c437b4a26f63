"""Where the subcommands print: reports to standard output, progress to standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

LOG_WIDTH = 200  # a pipe or a file has no edge to fold a table at
LOG_SECONDS = 10


def show(*reports: RenderableType) -> None:
    console = Console(markup=False, highlight=False)
    width = console.width if console.is_terminal else LOG_WIDTH
    for report in reports:
        console.width = width
        if isinstance(report, Table) and report.show_header:  # squeezed, it would split numbers
            natural = console.measure(report, options=console.options.update_width(LOG_WIDTH))
            console.width = max(width, natural.maximum)
        console.print(report)


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Yield a function to call as each step begins: a bar on a terminal, rare lines in a log."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    # With no thread to refresh it, the bar cannot disturb a measurement of host time.
    bar = Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    )
    task, done, logged = bar.add_task("", total=total), 0, time.monotonic()

    def begin(step: str) -> None:
        nonlocal done, logged
        bar.update(task, description=step, completed=done, refresh=True)
        done += 1
        if not console.is_terminal and time.monotonic() - logged >= LOG_SECONDS:
            print(f"[{done}/{total}] {step}", file=sys.stderr, flush=True)
            logged = time.monotonic()

    with bar:
        yield begin
