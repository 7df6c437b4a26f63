"""Which kernel, which cluster and which split a problem gets."""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cutegemm.planning import candidates
from cutegemm.planning.config import KernelConfig
from cutegemm.planning.cost import Model, Prediction
from cutegemm.planning.device import Device
from cutegemm.planning.plan import Choice, spec_for
from cutegemm.planning.problem import Problem
from cutegemm.planning.spec import KernelSpec, Signature
from cutegemm.planning.table import table_in_use
from cutegemm.planning.tiling import Counts, Tiling
from cutegemm.planning.traits import STRADDLINGS, Shape, Straddling, Traits

CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (1, 4), (4, 1), (2, 4), (4, 2))
GROUP_CLUSTERS = {"m": ((1, 1), (1, 2)), "k": CLUSTERS[:3]}  # taller ones pad each group more
CLUSTER_SPLITS = (1, 2, 3, 4, 6, 8)
WORKSPACE_MARGIN = 0.015  # a smaller gain is not worth a workspace and a second launch

# Two costs in a model, which a race of one kernel on cold operands does not show.
COLD_STREAM_CYCLES = 2000  # to fetch a streaming kernel's code again, with an activation or a c
LONE_MARGIN = 0.02  # a large tile with no multicast waits for L2, where the activations lie


class Estimate(NamedTuple):
    choice: Choice
    seconds: float


class Options(NamedTuple):
    """The plans for one kind of product."""

    choices: list[Choice]  # but for their widths
    transposed: bool  # whether the tiling and the model see the product so
    margins: np.ndarray  # factors on each plan's cycles,
    handicaps: np.ndarray  # and more cycles, that count only in the choice
    tiling: Tiling
    models: dict[Straddling, Model]

    def scores(self, cycles: np.ndarray) -> np.ndarray:
        return cycles * self.margins + self.handicaps

    def estimate(self, plan: int, counts: Counts, cycles: np.ndarray, device: Device) -> Estimate:
        config, swapped, splits, _ = self.choices[plan]
        width = config.narrowest and self.tiling.variants.width.item(counts.variant.item(plan))
        choice = Choice(config, swapped != self.transposed, splits, width)
        return Estimate(choice, cycles.item(plan) / device.clock_hz)


def best_estimate(problem: Problem, device: Device) -> Estimate:
    """The first of `rank`."""
    options, counts, prediction = _predict(problem, device, every_kernel=False)
    cycles = prediction.cycles
    return options.estimate(int(options.scores(cycles).argmin()), counts, cycles, device)


def rank(problem: Problem, device: Device, every_kernel: bool = False) -> dict[Estimate, str]:
    """Every choice, best first, and what bounds it. `every_kernel` looks beyond the twelve."""
    options, counts, prediction = _predict(problem, device, every_kernel)
    cycles, model = prediction.cycles, options.models[Straddling.of(problem)]
    return {
        options.estimate(plan, counts, cycles, device): model.bound(counts, prediction, plan)
        for plan in np.argsort(options.scores(cycles), kind="stable").tolist()
    }


def tuned_choice(problem: Problem, device: Device) -> Choice | None:
    return table_in_use(device).find(problem)


def is_transposed(signature: Signature) -> bool:
    """Tiles leave row by row, so a column-major output is computed as its transpose."""
    if signature.gated or signature.groups:
        return signature.groups == "n"
    return signature.out_major == "m"


def _predict(
    problem: Problem, device: Device, every_kernel: bool
) -> tuple[Options, Counts, Prediction]:
    options = _options(problem.signature(), device, every_kernel)
    shape = Shape.of(problem.swapped() if options.transposed else problem)
    counts = options.tiling.count(shape)
    return options, counts, options.models[Straddling.of(problem)].predict(shape, counts)


@functools.cache
def _options(signature: Signature, device: Device, tuning: bool) -> Options:
    transposed = is_transposed(signature)
    seen = signature.swapped() if transposed else signature
    members = (candidates.serving(each, seen) for each in candidates.list_for(signature, tuning))
    choices = [
        Choice(config, swapped, splits)
        for spec, swapped in dict.fromkeys(members)
        if spec.misfit is None
        for config, splits in _launches(spec, device, tuning)
    ]
    specs = [spec_for(signature, each.config, each.swapped != transposed) for each in choices]
    traits = Traits.of(list(zip(specs, choices, strict=True)), device)
    tiling = Tiling(traits, [spec.widths for spec in specs])
    models = {rows: Model(tiling, rows, device) for rows in STRADDLINGS}
    return Options(choices, transposed, *_surcharges(traits), tiling, models)


def _surcharges(t: Traits) -> tuple[np.ndarray, np.ndarray]:
    """Promoted tiles have one width, and so no cure but a workspace for a thin last wave."""
    workspace = (t.stream_splits > 1) * (1 - t.promotes)
    lone = (t.multicast == 1) * (1 - t.alone)
    cold = t.can_stream * (t.activated + t.c_bytes > 0)
    return 1 + WORKSPACE_MARGIN * workspace + LONE_MARGIN * lone, COLD_STREAM_CYCLES * cold


def _launches(spec: KernelSpec, device: Device, tuning: bool) -> list[tuple[KernelConfig, int]]:
    """The clusters and splits with which a kernel can run on the device."""
    config = spec.config
    if config.split == "cluster":
        return [(config, splits) for splits in CLUSTER_SPLITS if device.clusters[splits - 1]]
    # Stream-K: not at all, in as many equal parts of a tile as there is room for, or evenly.
    # That last wins so seldom beside narrower tiles that only the tuner tries it.
    streaming = (1, device.sms, 0) if tuning else (1, device.sms)
    return [
        (replace(config, cluster_m=rows, cluster_n=columns), splits)
        for rows, columns in GROUP_CLUSTERS.get(spec.signature.groups or "", CLUSTERS)
        if device.clusters[rows * columns - 1]
        for splits in (streaming if config.split == "stream" else (1,))
    ]
