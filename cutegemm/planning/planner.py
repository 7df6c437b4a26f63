"""Which kernel, which cluster and which split a problem gets."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cutegemm.planning import candidates
from cutegemm.planning.config import KernelConfig
from cutegemm.planning.cost import BOUNDS, Model, Shape, Traits
from cutegemm.planning.device import Device
from cutegemm.planning.plan import Choice
from cutegemm.planning.problem import Problem
from cutegemm.planning.spec import KernelSpec, Signature
from cutegemm.planning.table import table_in_use

CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (1, 4), (4, 1), (2, 4), (4, 2))
CLUSTER_SPLITS = (1, 2, 3, 4, 6, 8)
WORKSPACE_MARGIN = 1.02  # memory is not worth a smaller gain
CLUSTER_MARGIN = 1.003  # nor is twice the cluster, whose blocks wait for each other


class Estimate(NamedTuple):
    choice: Choice
    seconds: float
    bound: str


class Options(NamedTuple):
    choices: list[Choice]
    margins: np.ndarray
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
    if transposed := is_transposed(problem.signature()):
        problem = problem.swapped()
    shape = Shape.of(problem)
    kernels = candidates.list_for(problem, every_kernel)
    choices, margins, model = _options(problem.signature(), kernels, device)
    cycles, times = model.cycles(shape)
    scores = cycles * margins
    for _ in choices:
        best = scores.argmin()
        config, swapped, splits = choices[best]
        choice = Choice(config, swapped != transposed, splits)
        yield Estimate(choice, cycles.item(best) / device.clock_hz, BOUNDS[times[:, best].argmax()])
        scores[best] = np.inf


@functools.cache
def _options(signature: Signature, kernels: str, device: Device) -> Options:
    plans: dict[tuple[KernelSpec, Choice], None] = {}
    for config in candidates.LISTS[kernels]:
        # With few rows it is b, the weight, that should fill wgmma's 64.
        swapped = config.split == "cluster"
        own = signature.swapped() if swapped else signature
        spec = KernelSpec(own, candidates.adapted(config, own))
        if spec.misfit is None:
            for launch, splits in _launches(spec.config, device):
                plans[KernelSpec(own, launch), Choice(launch, swapped, splits)] = None
    choices = [choice for _, choice in plans]
    traits = Traits.of(list(plans), device)
    margins = np.where(traits.stream_splits > 1, WORKSPACE_MARGIN, 1.0)
    margins *= CLUSTER_MARGIN ** np.log2(traits.cluster_m * traits.cluster_n)
    return Options(choices, margins, Model(traits, device))


def _launches(config: KernelConfig, device: Device) -> list[tuple[KernelConfig, int]]:
    """The clusters and splits with which a kernel can run on the device."""
    if config.split == "cluster":
        return [(config, splits) for splits in CLUSTER_SPLITS if device.clusters[splits - 1]]
    # Stream-K: not at all, in as many equal parts of a tile as there is room for, or evenly.
    return [
        (replace(config, cluster_m=rows, cluster_n=columns), splits)
        for rows, columns in CLUSTERS
        if device.clusters[rows * columns - 1]
        for splits in ((1, device.sms, 0) if config.split == "stream" else (1,))
    ]
