"""Fit the cost model to a sweep, shortlist the kernels, and judge both. It needs no GPU."""

import argparse
import sys
from collections.abc import Callable
from math import log
from pathlib import Path
from statistics import fmean, geometric_mean

import results
from cost_model import KERNELS, LARGEST, PLANS, Costs, Plan, Shape, choose, cost
from results import Row

from cutegemm.lab.note import LabError

GUESS = Costs(multiply=0.5, load=0.5, zero_fill=0.002, megabyte=0.3, start=2, store=2, reduce=2)


def errors(rows: list[Row], costs: Costs) -> list[float]:
    """As logarithms, so that a short kernel counts as much as a long one."""
    return [log(cost(r.shape, plan, costs) / time) for r in rows for plan, time in r.plans.items()]


def fit(rows: list[Row]) -> Costs:
    """Nudge one constant at a time, by less and less, while the squared error falls."""
    costs = GUESS
    for turn in range(60):
        nudge = 1 + 0.2 * 0.93**turn
        for name, value in costs._asdict().items():
            tries = [costs._replace(**{name: value * factor}) for factor in (1, nudge, 1 / nudge)]
            costs = min(tries, key=lambda each: sum(error**2 for error in errors(rows, each)))
    return Costs(*(float(f"{value:.2g}") for value in costs))


def shortlist(shapes: list[Shape], costs: Costs, count: int) -> list[Plan]:
    """Again and again, add the plan that does most for all the shapes together."""

    def time(plans: list[Plan]) -> float:
        return geometric_mean(min(cost(shape, plan, costs) for plan in plans) for shape in shapes)

    kept: list[Plan] = []
    while len(kept) < count:
        kept.append(min((p for p in PLANS if p not in kept), key=lambda p: time([*kept, p])))
    return kept


def judge(sweep: results.Results) -> None:
    """Print the measured speed of the plans that cost_model.py chooses today."""

    def chosen(row: Row) -> float:
        if (plan := choose(row.shape)) not in row.plans:
            raise LabError(f"the sweep did not time {plan} at {row.shape}: run sweep.py again")
        return row.plans[plan]

    def summary(rows: list[Row], rival: Callable[[Row], float]) -> str:
        ratios = [rival(row) / chosen(row) for row in rows]
        return f"{geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    rivals: dict[str, Callable[[Row], float]] = {
        f"{LARGEST} always": lambda row: row.plans[LARGEST],
        "the fastest plan": lambda row: min(row.plans.values()),
        "cuBLAS": lambda row: row.cublas,
    }
    print(f"{'speed of the choice, against':30}{'over M':22}other shapes")
    for name, rival in rivals.items():
        print(f"{name:30}{summary(sweep.over_m, rival):22}{summary(sweep.others, rival)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=results.STORED, help="from sweep.py")
    try:
        sweep = results.read(parser.parse_args().file)
        if not (sweep.over_m and sweep.others):
            raise LabError("a sweep needs both the shapes over M and others")
        costs = fit(sweep.others)  # the sweep over M is kept back, to judge by
        print(sweep.machine)
        print(*(f"{name}={value}" for name, value in costs._asdict().items()), sep=", ")
        for name, rows in (("the other shapes", sweep.others), ("M, not fitted", sweep.over_m)):
            print(f"mean error over {name}: {fmean(map(abs, errors(rows, costs))):.0%}")
        kernels = shortlist([row.shape for row in sweep.rows], costs, len(KERNELS))
        print("kernels:", *kernels)
        judge(sweep)
    except LabError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
