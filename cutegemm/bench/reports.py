"""The results file of a benchmark that has suites and a kind of row of its own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from rich.table import Table
from rich.text import Text

from cutegemm.bench.documents import load_document, write_document
from cutegemm.bench.results import Rates

Row = TypeVar("Row")


@dataclass
class Results(Generic[Row]):
    environment: dict[str, str]
    rates: Rates
    suites: dict[str, list[Row]]


@dataclass(frozen=True)
class Reports:
    name: str  # of the command, and after "cutegemm-" of the format
    version: int
    stored: Any  # `Results` of the benchmark's rows
    suite_report: Callable[[str, Sequence[Any], Rates], Iterator[Table | Text]]
    error_peer: str | None = None  # whose error ours is shown as a multiple of

    def to_json(self, results: Results) -> str:
        return write_document(results, f"cutegemm-{self.name}", self.version)

    def load(self, path: Path) -> Results:
        command = f"cutegemm bench {self.name} --json"
        return load_document(path, self.stored, f"cutegemm-{self.name}", self.version, command)

    def heading(self, results: Results) -> Text:
        machine = ", ".join(f"{name} {value}" for name, value in results.environment.items())
        key = "Times are in µs. A ratio above 1 means that cutegemm is faster."
        if self.error_peer:
            key += f" The error is ours as a multiple of {self.error_peer}'s."
        return Text(f"{machine}\n{key}\n")
