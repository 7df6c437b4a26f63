"""Which kernel, which cluster and which split a problem gets."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cutegemm.planning import candidates
from cutegemm.planning.config import KernelConfig
from cutegemm.planning.cost import BOUNDS, Model
from cutegemm.planning.device import Device
from cutegemm.planning.plan import Choice
from cutegemm.planning.problem import Problem
from cutegemm.planning.spec import KernelSpec, Signature
from cutegemm.planning.table import table_in_use
from cutegemm.planning.traits import Shape, Straddling, Traits
from cutegemm.planning.widths import Widths

CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (1, 4), (4, 1), (2, 4), (4, 2))
GROUP_CLUSTERS = {"m": ((1, 1), (1, 2)), "k": CLUSTERS[:3]}  # taller ones pad each group more
CLUSTER_SPLITS = (1, 2, 3, 4, 6, 8)
# A workspace and a second launch are not worth a smaller gain: a share, and cycles.
WORKSPACE_MARGIN = 0.02, 600


class Estimate(NamedTuple):
    choice: Choice
    seconds: float
    bound: str


class Options(NamedTuple):
    choices: list[Choice]
    streams: np.ndarray  # 1 for each that needs a workspace
    widths: Widths
    model: Model


def best_estimate(problem: Problem, device: Device) -> Estimate:
    """The first of `rank`."""
    return next(_estimates(problem, device, every_kernel=False))


def rank(problem: Problem, device: Device, every_kernel: bool = False) -> list[Estimate]:
    """Every choice, best first. `every_kernel` looks beyond the problem's own twelve."""
    return list(_estimates(problem, device, every_kernel))


def tuned_choice(problem: Problem, device: Device) -> Choice | None:
    return table_in_use(device).find(problem)


def is_transposed(signature: Signature) -> bool:
    """Tiles leave row by row, so a column-major output is computed as its transpose."""
    if signature.gated or signature.groups:
        return signature.groups == "n"
    return signature.out_major == "m"


def _estimates(problem: Problem, device: Device, every_kernel: bool) -> Iterator[Estimate]:
    signature = problem.signature()
    if transposed := is_transposed(signature):
        problem = problem.swapped()
        signature = problem.signature()
    kernels = candidates.list_for(problem, every_kernel)
    choices, streams, widths, model = _options(signature, Straddling.of(problem), kernels, device)
    shape = Shape.of(problem)
    narrowed = widths.choose(shape)
    cycles, times = model.cycles(shape, narrowed)
    scores = cycles + (cycles * WORKSPACE_MARGIN[0] + WORKSPACE_MARGIN[1]) * streams
    for _ in choices:
        best = scores.argmin()
        config, swapped, splits, _ = choices[best]
        choice = Choice(
            config,
            swapped != transposed,
            splits,
            widths.width.item(narrowed[best]) if config.narrowest else 0,
        )
        yield Estimate(choice, cycles.item(best) / device.clock_hz, BOUNDS[times[:, best].argmax()])
        scores[best] = np.inf


@functools.cache
def _options(signature: Signature, rows: Straddling, kernels: str, device: Device) -> Options:
    choices, streams, widths = _plans(signature, kernels, device)
    return Options(choices, streams, widths, Model(widths.traits, rows, device))


@functools.cache
def _plans(
    signature: Signature, kernels: str, device: Device
) -> tuple[list[Choice], np.ndarray, Widths]:
    plans = [
        (spec, Choice(launch, swapped, splits))
        for spec, swapped in _kernels(signature, kernels)
        for launch, splits in _launches(spec, device)
    ]
    traits = Traits.of(plans, device)
    widths = Widths(traits, [spec.widths for spec, _ in plans])
    return [choice for _, choice in plans], 1.0 * (traits.stream_splits > 1), widths


def _kernels(signature: Signature, kernels: str) -> list[tuple[KernelSpec, bool]]:
    """Those of a list that serve the signature, and whether each swaps the operands."""
    found = []
    for config in candidates.LISTS[kernels]:
        for swapped in candidates.orientations(config):
            own = signature.swapped() if swapped else signature
            spec = KernelSpec(own, candidates.adapted(config, own))
            if spec.misfit is None and not (swapped and spec.epilogue == "strided"):
                found.append((spec, swapped))
    return list(dict.fromkeys(found))


def _launches(spec: KernelSpec, device: Device) -> list[tuple[KernelConfig, int]]:
    """The clusters and splits with which a kernel can run on the device."""
    config = spec.config
    if config.split == "cluster":
        return [(config, splits) for splits in CLUSTER_SPLITS if device.clusters[splits - 1]]
    # Stream-K: not at all, in as many equal parts of a tile as there is room for, or evenly.
    return [
        (replace(config, cluster_m=rows, cluster_n=columns), splits)
        for rows, columns in GROUP_CLUSTERS.get(spec.signature.groups or "", CLUSTERS)
        if device.clusters[rows * columns - 1]
        for splits in ((1, device.sms, 0) if config.split == "stream" else (1,))
    ]
