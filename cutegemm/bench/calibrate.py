"""Fit the cost model's constants to measurements, and judge it on others.

measure FILE              time the best candidates for each training shape (needs the GPU)
measure --held-out FILE   the same for shapes that are never fitted to
fit FILE                  rewrite planning/constants.json
judge FILE                compare the planner's choices with the fastest
"""

import argparse
import dataclasses
import json
import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cutegemm.bench.case import Case
from cutegemm.bench.choices import compile_ahead, decision_for, race, shortlist
from cutegemm.bench.suites import SUITES, random_cases
from cutegemm.files import write_atomically
from cutegemm.gpu import missing_gpu
from cutegemm.jit.device import local_device
from cutegemm.planning.constants import CONSTANTS_FILE, FITTED, Constants
from cutegemm.planning.cost import Model
from cutegemm.planning.device import Device
from cutegemm.planning.plan import Choice
from cutegemm.planning.planner import rank
from cutegemm.planning.spec import KernelConfig
from cutegemm.planning.tiling import Tiling
from cutegemm.planning.traits import Shape, Straddling, Traits

FORMAT = "cutegemm-calibration"
VERSION = 3  # earlier ones lack the later fields of a case and of a choice, which have defaults
CANDIDATES = 14
ROUNDS = 9
NEAR_TIE = 0.015  # in a fit, plans that are predicted this close share the choice
TRAINING = 120, 11  # count and seed


class Measurements(NamedTuple):
    device: Device
    races: dict[Case, dict[Choice, float]]  # seconds

    def to_json(self) -> str:
        configs = list(dict.fromkeys(c.config for seconds in self.races.values() for c in seconds))
        races = [
            [
                dataclasses.astuple(case),
                [(configs.index(c.config), *c[1:], round(1e6 * t, 2)) for c, t in seconds.items()],
            ]
            for case, seconds in self.races.items()
        ]
        document = {
            "format": FORMAT,
            "version": VERSION,
            "device": dataclasses.asdict(self.device),
            "configs": [dataclasses.asdict(config) for config in configs],
            "races": races,  # [case, [[config, swapped, splits, width, µs], ...]]
        }
        return json.dumps(document, separators=(",", ":")) + "\n"

    @staticmethod
    def read(path: Path) -> "Measurements":
        document = json.loads(path.read_text())
        if document.get("format") != FORMAT or document.get("version") not in range(1, VERSION + 1):
            raise ValueError(f"{path} does not hold {FORMAT} data of version {VERSION} or less")
        device = Device(**document["device"] | {"clusters": tuple(document["device"]["clusters"])})
        configs = [KernelConfig(**config) for config in document["configs"]]
        races = {
            Case(*case): {Choice(configs[i], *rest): 1e-6 * time for i, *rest, time in runs}
            for case, runs in document["races"]
        }
        return Measurements(device, races)


def training_cases(count: int, seed: int) -> list[Case]:
    """Random shapes; more that are middling or tall, where the choice is hardest; some with a
    model's round widths, or a small transformer's; and each slower epilogue and other form."""
    ragged = random_cases(2 * count, seed)
    round_ = [
        Case(
            c.m if i % 2 else 16 * math.ceil(c.m / 16),
            512 * math.ceil(c.n / 256),
            256 * math.ceil(c.k / 256),
        )
        for i, c in enumerate(ragged[count:])
    ]
    large = [case for case in round_ if case.m >= 512]
    epilogues = [
        variant
        for case in (dataclasses.replace(case, k=256 * math.ceil(case.k / 768)) for case in large)
        for variant in (
            dataclasses.replace(case, bias=True, activation="gelu_tanh"),
            dataclasses.replace(case, bias=True, residual=True),
            dataclasses.replace(case, n=case.n + 1),
        )
    ]
    odd_k = [
        dataclasses.replace(case, k=case.k + 1) for case in ragged[: count // 4] if case.m <= 64
    ]
    middling = [case for case in random_cases(4 * count, seed + 1) if 64 <= case.m <= 2048][:count]
    narrow = [
        dataclasses.replace(case, n=case.n // 4, bias=True, residual=i % 2 == 0)
        for i, case in enumerate(round_[: count // 2])
    ]
    forms = [
        variant
        for case in round_[: count // 8]
        for variant in (
            dataclasses.replace(case, dtype="e4m3", scales="row"),
            dataclasses.replace(case, dtype="e4m3", scales="block"),
            dataclasses.replace(case, activation="silu", gated=True),
            dataclasses.replace(case, m=4 * case.m, n=case.n // 4, groups=16),
        )
    ]
    tall = [case for case in random_cases(12 * count, seed + 2) if case.m >= 1024][: 2 * count]
    layers = [
        layer
        for case in middling[: count // 3]
        for m, width in [(16 * math.ceil(case.m / 8), 128 * (4 + case.k // 8 % 9))]
        for layer in (
            Case(m, 3 * width, width, bias=True),
            Case(m, width, width, bias=True, residual=True),
            Case(m, 4 * width, width, bias=True, activation="gelu"),
            Case(m, width, 4 * width, bias=True, residual=True),
        )
    ]
    cases = (*ragged[:count], *middling, *tall, *round_, *narrow, *epilogues, *layers, *odd_k)
    benchmarked = {(c.m, c.n, c.k) for suite in SUITES.values() for c in suite}
    return [c for c in dict.fromkeys((*cases, *forms)) if (c.m, c.n, c.k) not in benchmarked]


def measure(cases: Iterable[Case]) -> Measurements:
    races = [(case, shortlist(case, CANDIDATES, every_kernel=False)) for case in cases]
    compile_ahead(races)
    return Measurements(local_device(), {case: race(case, some, ROUNDS) for case, some in races})


class Samples(NamedTuple):
    """Every timing of some measurements, as the model sees it."""

    tiling: Tiling  # with each plan at the width that was timed
    shapes: Shape
    rows: Straddling
    cycles: np.ndarray
    cases: np.ndarray  # the index of each one's

    @staticmethod
    def of(measured: Measurements) -> "Samples":
        plans, shapes, rows, seconds, cases = [], [], [], [], []
        for index, (case, race_) in enumerate(measured.races.items()):
            for choice, time in race_.items():
                lowered, plan, _ = decision_for(case, measured.device, choice)
                plans.append((plan.spec, choice))
                shapes.append(Shape.of(lowered.problem))
                rows.append(Straddling.of(lowered.problem))
                seconds.append(time)
                cases.append(index)
        traits = Traits.of(plans, measured.device)
        return Samples(
            Tiling(traits, [range(int(width), int(width) + 1) for width in traits.width]),
            Shape(*np.array(shapes, dtype=float).T),
            Straddling(*np.array(rows, dtype=float).T),
            np.array(seconds) * measured.device.clock_hz,
            np.array(cases),
        )


def fit(samples: Samples, device: Device) -> Constants:
    """Least squares on the logarithm of the times, and on what a wrong choice would lose.

    Most of each case's common error is forgiven, and slow candidates weigh less, because only the
    order among the fast ones decides a plan.
    """
    from scipy.optimize import least_squares

    tiling, shapes, rows, cycles, cases = samples
    counts, firsts = tiling.count(shapes), np.unique(cases, return_index=True)[1]

    def over_least(times: np.ndarray) -> np.ndarray:
        return np.log(times / np.minimum.reduceat(times, firsts)[cases])

    def mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.bincount(cases, values * weights) / np.bincount(cases, weights)

    loss = over_least(cycles)
    weight = np.maximum(np.exp(-3 * loss), 0.15)

    def residuals(values: np.ndarray) -> np.ndarray:
        model = Model(tiling, rows, device, Constants(*values.tolist()))
        predicted = model.predict(shapes, counts).cycles
        error = np.log(predicted / cycles)
        error = weight * (error - 0.8 * mean(error, weight)[cases])
        error /= (1 + (error / 0.06) ** 2) ** 0.25  # an outlier counts for less
        regret = mean(loss, np.exp(-over_least(predicted) / NEAR_TIE))
        # A slight pull keeps in place a constant on which no measurement bears.
        pull = 0.003 * (values - start) / np.maximum(start, 0.05)
        return np.concatenate([error, 5 * regret, pull])

    start = np.maximum(FITTED, 1e-3)
    found = least_squares(residuals, start, bounds=(0, np.inf), x_scale="jac", max_nfev=25)
    return Constants(*(float(f"{value:.3g}") if value > 1e-4 else 0.0 for value in found.x))


def judge(measured: Measurements) -> list[float]:
    """For each case, the time of the planner's choice over that of its fastest candidate.

    Only candidates that were measured count, the planner's own included.
    """
    ratios = []
    for case, seconds in measured.races.items():
        problem = decision_for(case, measured.device).lowered.problem
        choices = (estimate.choice for estimate in rank(problem, measured.device))
        if times := [seconds[choice] for choice in choices if choice in seconds]:
            ratios.append(times[0] / min(times))
    return ratios


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=("measure", "fit", "judge"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--held-out", action="store_true", help="measure the `random` suite")
    arguments = parser.parse_args(argv)
    if arguments.action == "measure":
        if fault := missing_gpu() or (arguments.file.exists() and f"{arguments.file} exists"):
            parser.error(f"cannot measure: {fault}")
        measured = measure(SUITES["random"] if arguments.held_out else training_cases(*TRAINING))
        write_atomically(arguments.file, measured.to_json().encode())
        return
    try:
        measured = Measurements.read(arguments.file)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if arguments.action == "fit":
        text = json.dumps(fit(Samples.of(measured), measured.device)._asdict(), indent=1) + "\n"
        write_atomically(CONSTANTS_FILE, text.encode())
        print(text, end="")
    else:
        ratios = judge(measured)
        mean, over = statistics.geometric_mean(ratios), sum(ratio > 1.1 for ratio in ratios)
        print(
            f"{len(ratios)} cases: the choice is {mean - 1:.1%} slower than the best candidate on "
            f"average, and {max(ratios) - 1:.1%} at worst; {over} are over 10%"
        )


if __name__ == "__main__":
    main()
