"""Tuning tables: choices that were measured on one kind of GPU, and that overrule the model.

docs/tuning.md describes the file. Every release reads the tables of all earlier ones.
"""

import dataclasses
import functools
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple, cast

import platformdirs

from cutegemm.kernels.gemm import terms
from cutegemm.kernels.gemm.config import KernelConfig
from cutegemm.kernels.gemm.plan import Choice
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.kernels.gemm.signature import Load, Signature
from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.runtime.device import Device

FORMAT = "cutegemm-tuning"
VERSION = 4
OLDEST_VERSION = 3


class TableError(ValueError):
    """A table that cannot be used, and why."""


class Family(NamedTuple):
    """Problems that differ only in M."""

    signature: Signature
    n: int
    k: int
    batch: int

    @staticmethod
    def of(problem: Problem) -> "Family":
        batch = problem.batch[0] * problem.batch[1]
        return Family(problem.signature().with_any_activation(), problem.n, problem.k, batch)


class Span(NamedTuple):
    first_m: int
    last_m: int
    choice: Choice


@dataclasses.dataclass
class Table:
    device: Device
    spans: dict[Family, list[Span]] = dataclasses.field(default_factory=dict)

    def find(self, problem: Problem) -> Choice | None:
        spans = self.spans.get(Family.of(problem), ()) if self.spans else ()
        return next((s.choice for s in spans if s.first_m <= problem.m <= s.last_m), None)

    def add(self, family: Family, new: Span) -> None:
        """The new span replaces what it overlaps, and joins neighbours of the same choice."""
        spans = [new]
        for old in self.spans.get(family, ()):
            spans.append(old._replace(last_m=min(old.last_m, new.first_m - 1)))
            spans.append(old._replace(first_m=max(old.first_m, new.last_m + 1)))
        joined: list[Span] = []
        for span in sorted((s for s in spans if s.first_m <= s.last_m), key=lambda s: s.first_m):
            if joined and (joined[-1].last_m + 1, joined[-1].choice) == (span.first_m, span.choice):
                span = span._replace(first_m=joined.pop().first_m)
            joined.append(span)
        self.spans[family] = joined


def table_path(device: Device) -> Path:
    chosen = os.environ.get("CUTEGEMM_TUNING_DIR")
    folder = Path(chosen).expanduser() if chosen else platformdirs.user_data_path("cutegemm")
    return folder / f"{re.sub(r'[^a-z0-9]+', '-', device.name.lower())}-{device.sms}.json"


@functools.cache
def table_in_use(device: Device) -> Table:
    """Read the device's table, once in a process."""
    try:
        return read_table(device)
    except TableError as error:
        warnings.warn(f"cutegemm ignores a tuning table: {error}", stacklevel=1)
        return Table(device)


def read_table(device: Device) -> Table:
    path = table_path(device)
    try:
        return _parse(json.loads(path.read_bytes()), device)
    except FileNotFoundError:
        return Table(device)
    except TableError as error:
        raise TableError(f"{path} {error}") from None
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise TableError(f"{path} is damaged or unreadable ({error!r})") from None


def _signature(stored: dict[str, Any]) -> Signature:
    kinds = {kind.__name__: kind for kind in terms.Term.__subclasses__()}
    return Signature(**stored)._replace(
        block_scaling=stored["block_scaling"] and tuple(stored["block_scaling"]),
        terms=tuple(kinds[name]() for name in stored["terms"]),
        loads=tuple(Load(**load) for load in stored["loads"]),
        gated="Gate" in stored["terms"],
    )


def _from_version_3(old: dict[str, Any]) -> dict[str, Any]:
    """Version 3 has a flag for each feature of the epilogue, where 4 lists terms and loads."""
    scaled, rows = old["a_scaling"] is not None, old["a_scaling"] == "row"
    plain = not (scaled or old["gated"] or old["groups"])
    bias = "row" if old["bias_along_n"] else "column" if old["bias_along_m"] else "tile"
    features = [
        (plain, "Scale", []),
        (rows, "RowScales", [Load("scale_a", "column"), Load("scale_b", "row")]),
        (old["bias_dtype"], "Bias", [Load("bias", cast(Any, bias), old["bias_dtype"])]),
        (old["c_dtype"], "Residual", [Load("c", "tile", old["c_dtype"], old["c_like_out"])]),
        (old["keeps"], "Save", []),
        (old["keeps"] and old["gated"], "SaveUp", []),
        (old["activated"], "Activation", []),
        (old["gated"], "Gate", []),
    ]
    loads = [load for present, _, loads in features if present for load in loads]
    loads += [
        Load(name, "scalar")
        for name in ("alpha", "beta")[: plain + (plain and bool(old["c_dtype"]))]
    ]
    return {key: old[key] for key in Signature._fields if key in old} | {
        "block_scaling": (old["a_scaling"], old["b_scaling"]) if scaled and not rows else None,
        "terms": [name for present, name, _ in features if present],
        "loads": [load._asdict() for load in loads],
    }


def _parse(document: dict[str, Any], device: Device) -> Table:
    if document["format"] != FORMAT:
        raise TableError("is not a tuning table")
    if (version := document["version"]) not in range(OLDEST_VERSION, VERSION + 1):
        remedy = "needs a newer cutegemm" if version > VERSION else "no release has written"
        raise TableError(f"has version {version}, which {remedy}")
    name, sms = document["device"]["name"], document["device"]["sms"]
    if (name, sms) != (device.name, device.sms):
        raise TableError(f"was measured on another GPU ({name}, {sms} SMs)")
    table = Table(device)
    for entry in document["entries"]:
        stored = _from_version_3(entry["signature"]) if version == 3 else entry["signature"]
        family = Family(_signature(stored), entry["n"], entry["k"], entry["batch"])
        config = KernelConfig(**entry["config"])
        choice = Choice(config, entry["swapped"], entry["splits"], entry["width"])
        first_m, last_m = entry["m"]
        numbers = (first_m, last_m, *family[1:], choice.splits, choice.width)
        if any(type(number) is not int for number in numbers) or min(numbers) < 0:
            raise ValueError(f"bad numbers in {entry}")
        signature = family.signature.swapped() if choice.swapped else family.signature
        spec = KernelSpec(signature, config)
        if spec.misfit:
            raise TableError(f"chooses {config}, but {spec.misfit}")
        if choice.width not in (0, *spec.widths):
            raise TableError(f"chooses {config}, which cannot be {choice.width} wide")
        table.add(family, Span(first_m, last_m, choice))
    return table
