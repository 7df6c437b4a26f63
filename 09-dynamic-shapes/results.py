"""The sweep's measurements, and the file that keeps them."""

import json
from pathlib import Path
from typing import NamedTuple

from cost_model import LARGEST, PLANS, Plan, Shape

from cutegemm.files import write_atomically
from cutegemm.lab.note import LabError

FORMAT = 1
STORED = Path(__file__).with_name("sweep.json")
WEIGHT = (4096, 4096)  # the N and K of the sweep over M


class Row(NamedTuple):
    """One shape's times, in microseconds. A plan that was not worth timing is absent."""

    shape: Shape
    cublas: float
    plans: dict[Plan, float]


class Results(NamedTuple):
    machine: str
    rows: list[Row]

    @property
    def over_m(self) -> list[Row]:
        return [row for row in self.rows if row.shape[1:] == WEIGHT]

    @property
    def others(self) -> list[Row]:
        return [row for row in self.rows if row.shape[1:] != WEIGHT]


def read(path: Path = STORED) -> Results:
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["format"] != FORMAT:
            raise LabError(f"{path} has format {stored['format']}; this version reads {FORMAT}.")
        rows = []
        for name, times in stored["microseconds"].items():
            m, n, k = map(int, name.split("x"))
            plans = {plan: float(times[str(plan)]) for plan in PLANS if str(plan) in times}
            if LARGEST not in plans or not min(m, n, k, *times.values()) > 0:
                raise ValueError(f"the times of {name} are incomplete")
            rows.append(Row((m, n, k), float(times["cuBLAS"]), plans))
        return Results(stored["machine"], rows)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise LabError(f"{path} holds no sweep: {error!r}") from error


def write(results: Results, path: Path) -> None:
    """Keep each shape on one line."""
    microseconds = {
        "x".join(map(str, row.shape)): {"cuBLAS": round(row.cublas, 2)}
        | {str(plan): round(time, 2) for plan, time in row.plans.items()}
        for row in results.rows
    }
    stored = {"format": FORMAT, "machine": results.machine, "microseconds": microseconds}
    write_atomically(path, (json.dumps(stored).replace("}, ", "},\n") + "\n").encode())
