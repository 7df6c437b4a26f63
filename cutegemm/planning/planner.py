"""Which kernel, which cluster and which split a problem gets."""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cutegemm.planning import candidates
from cutegemm.planning.config import KernelConfig
from cutegemm.planning.correction import FINALISTS, Correction, is_in_range, stored_network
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

# Candidates in a race share one clock, so the network cannot see which of them draws less power.
FAVOURITE_MARGIN = 0.02  # by which another finalist has to beat the model's favourite,
POWER_LIMITED = 2048**3  # in a product of at least so many multiply-adds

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
    models: dict[Straddling, tuple[Model, Correction | None]]

    def estimate(self, plan: int, counts: Counts, cycles: float, device: Device) -> Estimate:
        config, swapped, splits, _ = self.choices[plan]
        width = config.narrowest and self.tiling.variants.width.item(counts.variant.item(plan))
        choice = Choice(config, swapped != self.transposed, splits, width)
        return Estimate(choice, cycles / device.clock_hz)


def best_estimate(problem: Problem, device: Device) -> Estimate:
    """The first of `rank`."""
    options = _options(problem.signature(), device, False)
    counts, prediction, plans, scores, factors = _predict(problem, options)
    place = int(scores.argmin())
    plan = plans.item(place)
    cycles = prediction.cycles.item(plan) * factors.item(place)
    return options.estimate(plan, counts, cycles, device)


def rank(problem: Problem, device: Device, every_kernel: bool = False) -> dict[Estimate, str]:
    """Every choice, best first, and what bounds it. `every_kernel` looks beyond the twelve."""
    options = _options(problem.signature(), device, every_kernel)
    counts, prediction, plans, scores, factors = _predict(problem, options)
    finalists, cycles = plans[:FINALISTS], prediction.cycles.copy()
    cycles[finalists] *= factors
    order = np.concatenate((finalists[scores.argsort(kind="stable")], plans[FINALISTS:]))
    bound = options.models[Straddling.of(problem)][0].bound
    return {
        options.estimate(plan, counts, cycles.item(plan), device): bound(counts, prediction, plan)
        for plan in order.tolist()
    }


def _predict(
    problem: Problem, options: Options
) -> tuple[Counts, Prediction, np.ndarray, np.ndarray, np.ndarray]:
    """With the plans in the model's order, and the finalists' scores and correcting factors."""
    shape = Shape.of(problem.swapped() if options.transposed else problem)
    model, correction = options.models[Straddling.of(problem)]
    counts = options.tiling.count(shape)
    prediction = model.predict(shape, counts)
    scores = prediction.cycles * options.margins + options.handicaps
    if correction is None or not is_in_range(problem):
        plans = scores.argsort(kind="stable")
        scores = scores[plans[:FINALISTS]]
        return counts, prediction, plans, scores, np.ones_like(scores)
    plans = scores.argsort()  # the network breaks the ties, and a stable sort is slower
    finalists = plans[:FINALISTS]
    factors = correction.factors(counts, prediction, finalists)
    scores = scores.take(finalists) * factors
    if problem.m * problem.n * problem.k >= POWER_LIMITED:
        scores[0] *= 1 - FAVOURITE_MARGIN
    return counts, prediction, plans, scores, factors


def tuned_choice(problem: Problem, device: Device) -> Choice | None:
    return table_in_use(device).find(problem)


def is_transposed(signature: Signature) -> bool:
    """Tiles leave row by row, so a column-major output is computed as its transpose."""
    if signature.gated or signature.groups:
        return signature.groups == "n"
    return signature.out_major == "m"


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
    network = stored_network()
    corrects = not tuning and network.serves(signature, device)  # the tuner's kernels are new to it
    models = {
        rows: (
            Model(tiling, rows, device),
            Correction(network, tiling.variants, rows) if corrects else None,
        )
        for rows in STRADDLINGS
    }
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
