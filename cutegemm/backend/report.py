"""What the backend did with each matrix product."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from cutegemm.ops.operator import Operator
from cutegemm.runtime.local import local_device


@dataclass(frozen=True)
class Fused:
    """One call of the library, and what it stands for."""

    layer: str
    backward: bool
    shape: tuple[int | None, ...]  # (M, N, K), in the call that was compiled
    call: str
    epilogue: tuple[str, ...]  # of "bias", "residual" and an activation, in the order of the sum
    note: str  # what follows the product and is not fused, and why
    _on_meta: Operator | None = field(repr=False, compare=False)  # None if a size depends on data

    @property
    def plan(self) -> str:
        """Dynamic sizes are planned again as they change. This is the plan for `shape`."""
        return str(self._on_meta.plan(local_device())) if self._on_meta else "planned at run time"

    def _outcome(self) -> str:
        call = " + ".join((self.call, *self.epilogue))
        return "\n      ".join(filter(None, (call, self.plan, self.note)))


@dataclass(frozen=True)
class Left:
    """A product that stays with torch."""

    layer: str
    backward: bool
    shape: tuple[int | None, ...]
    reason: str

    def _outcome(self) -> str:
        return self.reason


@dataclass
class GraphReport:
    """One graph of Dynamo's, with its backward pass if it has one."""

    fused: list[Fused] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)
    stages: dict[str, str] = field(default_factory=dict)  # "captured", "fused", "quantized"

    def __str__(self) -> str:
        lines = [f"{len(self.fused)} calls of cutegemm, {len(self.left)} left to torch"]
        for title, entries in (("Fused", self.fused), ("Left", self.left)):
            if entries:
                lines += [f"  {title}:", *_rows(entries)]
        return "\n".join(lines)


@dataclass(frozen=True)
class CompileReport:
    graphs: tuple[GraphReport, ...]

    @property
    def fused(self) -> list[Fused]:
        return [entry for graph in self.graphs for entry in graph.fused]

    @property
    def left(self) -> list[Left]:
        return [entry for graph in self.graphs for entry in graph.left]

    def __str__(self) -> str:
        if not self.graphs:
            return "Nothing has been compiled: torch.compile waits for the model's first call."
        return "\n".join(f"Graph {i}: {graph}" for i, graph in enumerate(self.graphs, 1))


graphs: list[GraphReport] = []


def compile_report() -> CompileReport:
    """What `backend="cutegemm"` has fused and left since the last `torch.compiler.reset()`."""
    return CompileReport(tuple(graphs))


def _rows(entries: Iterable[Fused | Left]) -> list[str]:
    """Layers that differ only in their number share a row."""
    counts: Counter[tuple[str, str]] = Counter()
    first: dict[tuple[str, str], str] = {}
    for entry in entries:
        shape = "×".join("?" if size is None else str(size) for size in entry.shape)
        rest = f"{' (backward)' * entry.backward}, {shape}: {entry._outcome()}"
        key = re.sub(r"(?<=\.)\d+\b", "*", entry.layer), rest
        counts[key] += 1
        first.setdefault(key, entry.layer)
    return [
        f"    {f'{count} × {key[0]}' if count > 1 else first[key]}{'' if key[0] else 'product'}"
        + key[1]
        for key, count in counts.items()
    ]
