"""What a run measured, and its JSON file. docs/benchmarks.md describes the format."""

import dataclasses
import json
import math
import types
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cutegemm.bench.case import Case

FORMAT = "cutegemm-bench"
VERSION = 1


@dataclass(frozen=True)
class Outcome:
    """One contender on one case, in its fastest way. A failure has nothing else but its way."""

    way: str
    failure: str | None = None
    error: float | None = None  # relative L2, against float64
    extra_bytes: int | None = None  # device memory that a call takes beyond its output
    seconds: float | None = None
    spread: float | None = None
    host_seconds: float | None = None


@dataclass(frozen=True)
class Row:
    case: Case
    outcomes: dict[str, Outcome]  # by contender; one with no way to do the case is absent

    def seconds(self, *contenders: str) -> float | None:
        """The time of the fastest of the contenders that has one."""
        times = (self.outcomes[name].seconds for name in contenders if name in self.outcomes)
        return min(filter(None, times), default=None)


@dataclass(frozen=True)
class Rates:
    flops: float  # the tensor cores', a second
    bytes: float  # read and written by a device copy, a second

    def __post_init__(self) -> None:
        if min(self.flops, self.bytes) <= 0:
            raise ValueError("rates must be positive")

    def floor(self, case: Case) -> float:
        """Seconds for the arithmetic alone or for moving each byte once, whichever is longer."""
        return max(case.flops / self.flops, (case.input_bytes + case.output_bytes) / self.bytes)


@dataclass(frozen=True)
class FirstCall:
    case: Case
    compiled_seconds: float  # with an empty cache
    loaded_seconds: float  # from the disk cache


@dataclass
class Results:
    environment: dict[str, str]
    rates: Rates | None  # None if nothing was timed
    suites: dict[str, list[Row]]
    first_call: FirstCall | None = None


def to_json(results: Results) -> str:
    document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(results)}
    return json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def load(path: Path) -> Results:
    """Read a stored run. Raises ValueError, naming the file and the fault, if it is not one."""
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by `cutegemm bench --json`")
    if document.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {document.get('version')}, and this cutegemm reads "
            f"version {VERSION}: use the cutegemm that wrote it"
        )
    try:
        return _build(Results, document, "results")
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _build(kind: Any, value: Any, where: str) -> Any:
    """Turn parsed JSON into the annotated type. Unknown keys are a later release's, and ignored."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else _build(arguments[0], value, where)
    if origin is list and isinstance(value, list):
        return [_build(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _build(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields = typing.get_type_hints(kind).items()
        return kind(**{name: _build(of, value.get(name), f"{where}.{name}") for name, of in fields})
    if kind is float and type(value) in (int, float) and 0 <= value < math.inf:
        return float(value)
    if kind is not float and type(value) is kind:
        return value
    raise ValueError(f"{where} is {'missing' if value is None else repr(value)[:60]}")
