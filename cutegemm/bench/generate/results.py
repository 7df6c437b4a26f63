"""What a run measured, its JSON file and its table. docs/generate.md describes the format."""

from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.table import Column, Table

from cutegemm.bench.documents import Figure, load_document, write_document
from cutegemm.bench.generate.workload import INDUCTOR

FORMAT = "cutegemm-bench-generate"
VERSION = 1
FIGURES = ("tokens/s", "spread", "over Inductor", "GiB", "first call, s", "error")


@dataclass(frozen=True)
class Stalls:
    """What was compiled during the calls with prompts of random lengths."""

    calls: int  # that were finished. They stop at the first that needs a new graph.
    kernels: int
    graphs: int
    slowest_seconds: Figure | None

    def __str__(self) -> str:
        slowest = f", the slowest {self.slowest_seconds:.2f} s" if self.slowest_seconds else ""
        if self.graphs:
            return f"a new graph after {self.calls} calls"
        return f"{self.kernels or 'no'} kernels and no graph in {self.calls} calls{slowest}"


@dataclass
class Outcome:
    """One contender's. It keeps whatever was measured before a failure."""

    failure: str | None = None
    first_seconds: Figure | None = None  # from empty caches
    error: Figure | None = None  # of the logits: relative L2, against the same model run eagerly
    tokens_per_second: Figure | None = None  # of wall time, with the prompt's
    spread: Figure | None = None
    peak_bytes: int | None = None
    stalls: Stalls | None = None


@dataclass
class Results:
    environment: dict[str, str]
    workload: str
    outcomes: dict[str, Outcome]


def to_json(results: Results) -> str:
    return write_document(results, FORMAT, VERSION)


def load(path: Path) -> Results:
    return load_document(path, Results, FORMAT, VERSION, "cutegemm bench generate --json")


def table(results: Results) -> Table:
    columns = (Column(name, justify="right") for name in FIGURES)
    found = Table("contender", *columns, "compiled later", box=box.SIMPLE_HEAD)
    peer = results.outcomes.get(INDUCTOR, Outcome()).tokens_per_second
    for name, x in results.outcomes.items():
        speed = x.tokens_per_second
        cells = (
            (speed, "{:.1f}"),
            (x.spread, "{:.1%}"),
            (speed / peer if speed and peer else None, "{:.2f}x"),
            (x.peak_bytes and x.peak_bytes / 2**30, "{:.2f}"),
            (x.first_seconds, "{:.1f}"),
            (x.error, "{:.1%}"),
            (f"failed: {x.failure}" if x.failure else x.stalls, "{}"),
        )
        found.add_row(name, *("" if value is None else form.format(value) for value, form in cells))
    return found
