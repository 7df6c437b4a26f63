"""Which kernel, which cluster and which split a problem gets."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cutegemm.kernels.gemm.config import KernelConfig
from cutegemm.kernels.gemm.plan import Choice, Plan, make_plan, spec_for
from cutegemm.kernels.gemm.planner import candidates
from cutegemm.kernels.gemm.planner.correction import FINALISTS, features, stored_network
from cutegemm.kernels.gemm.planner.cost import bound, copy_seconds, predict
from cutegemm.kernels.gemm.planner.table import table_in_use
from cutegemm.kernels.gemm.planner.traits import Shape, Traits, count_tiles
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.kernels.gemm.signature import Signature
from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.runtime.device import Device

CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (1, 4), (4, 1), (2, 4), (4, 2))
GROUP_CLUSTERS = {"m": ((1, 1), (1, 2)), "k": CLUSTERS[:3]}  # taller ones pad each group more
CLUSTER_SPLITS = (1, 2, 3, 4, 6, 8)

WORKSPACE_MARGIN = 0.015  # a smaller gain is not worth a workspace and a second launch
GROUPS_MARGIN = 0.15  # the same with groups, whose last wave the host can only guess

# Candidates in a race share one clock, so the network cannot see which of them draws less power.
FAVOURITE_MARGIN = 0.02  # by which another finalist has to beat the model's favourite,
POWER_LIMITED = 2048**3  # in a product of at least so many multiply-adds

# Two costs in a model, which a race of one kernel on cold operands does not show.
COLD_STREAM_CYCLES = 2000  # to fetch a streaming kernel's code again, with an activation or a c
LONE_MARGIN = 0.02  # a large tile with no multicast waits for L2, where the activations lie


class Estimate(NamedTuple):
    choice: Choice
    seconds: float
    bound: str  # what takes longest


def choose_plan(problems: Sequence[Problem], device: Device, choice: Choice | None = None) -> Plan:
    """Plan the way to run a call that is predicted to be fastest, with its copies.

    `problems` comes from `lower`. The tuner and the tests bring their own `choice`.
    """
    if choice:
        problems = problems[1:] if choice.config.thread_loads else problems[:1]

    def seconds(problem: Problem) -> float:
        copies = (math.prod(x.copy[0]) for x in (problem.a, problem.b) if x.copy)
        launches = math.prod(problem.outer) * next(rank(problem, device)).seconds
        return launches + sum(copy_seconds(elements, device) for elements in copies)

    problem = min(problems, key=seconds) if len(problems) > 1 else problems[0]
    choice = choice or table_in_use(device).find(problem) or next(rank(problem, device)).choice
    return make_plan(problem, choice, device)


def rank(problem: Problem, device: Device, tuning: bool = False) -> Iterator[Estimate]:
    """Yield every choice, best first. With `tuning`, those that only the tuner tries count too."""
    signature = problem.signature().with_any_activation()
    transposed, (choices, traits) = is_transposed(signature), _options(signature, device, tuning)
    shape = Shape.of(problem.swapped() if transposed else problem, signature.parts)
    counts = count_tiles(shape, traits)
    prediction = predict(shape, counts, device)

    cycles = prediction.cycles.copy()
    scores = _handicapped(counts.plans, cycles, signature.groups is not None)
    order = scores.argsort(kind="stable")
    if (network := stored_network()).serves(problem, signature, device):
        finalists = order[:FINALISTS]
        factors = network.factors(features(shape, counts, prediction)[:, finalists])
        cycles[finalists] *= factors
        if problem.m * problem.n * problem.k >= POWER_LIMITED:
            factors[0] *= 1 - FAVOURITE_MARGIN
        order[:FINALISTS] = finalists[(scores[finalists] * factors).argsort(kind="stable")]
    for plan in order.tolist():
        config, swapped, splits, _ = choices[plan]
        width = config.narrowest and int(counts.plans.width[plan])
        choice = Choice(config, swapped != transposed, splits, width)
        yield Estimate(choice, cycles.item(plan) / device.clock_hz, bound(prediction, plan))


def _handicapped(t: Traits, cycles: np.ndarray, grouped: bool) -> np.ndarray:
    """Add what counts only in the choice. Only stream-K fills a promoted kernel's last wave."""
    workspace = GROUPS_MARGIN if grouped else WORKSPACE_MARGIN * (1 - t.promotes)
    margin = workspace * (t.stream_splits > 1) + LONE_MARGIN * (t.multicast == 1) * (1 - t.alone)
    cold = t.can_stream * (t.activated + t.c_bytes > 0)
    return cycles * (1 + margin) + COLD_STREAM_CYCLES * cold


def is_transposed(signature: Signature) -> bool:
    """Tiles leave row by row, so a column-major output is computed as its transpose."""
    if signature.gated or signature.groups:
        return signature.groups == "n"
    return signature.out_major == "m"


@functools.cache
def _options(signature: Signature, device: Device, tuning: bool) -> tuple[list[Choice], Traits]:
    """List the choices for one kind of product, all but their widths."""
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
    return choices, Traits.of(list(zip(specs, choices, strict=True)), device)


def _launches(spec: KernelSpec, device: Device, tuning: bool) -> list[tuple[KernelConfig, int]]:
    """List the clusters and splits with which a kernel can run on the device."""
    config = spec.config
    if config.split == "cluster":
        return [(config, splits) for splits in CLUSTER_SPLITS if device.clusters[splits - 1]]
    # Stream-K: not at all, in as many equal parts of a tile as there is room for, or evenly.
    # That last wins so seldom beside narrower tiles that only the tuner tries it.
    streaming = (1, device.sms, 0) if tuning else (1, device.sms)
    return [
        (replace(config, cluster_m=rows, cluster_n=columns), splits)
        for rows, columns in GROUP_CLUSTERS.get(spec.signature.groups or "", CLUSTERS)
        if device.clusters[rows * columns - 1] and not (spec.signature.gathers and columns > 1)
        for splits in (streaming if config.split == "stream" else (1,))
    ]
