"""Which kernel, and which split, a problem gets."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cutegemm.planning import candidates
from cutegemm.planning.cost import BOUNDS, LINE, KernelCost, Shape
from cutegemm.planning.device import Device
from cutegemm.planning.plan import Choice
from cutegemm.planning.problem import Problem
from cutegemm.planning.spec import KernelSpec, Signature
from cutegemm.planning.table import table_in_use

CLUSTER_SIZES = (8, 6, 4, 3, 2)
LEAST_SHARE = 3  # steps; a shorter share of K costs more to add up than it saves
WORKSPACE_MARGIN = 1.04  # memory is not worth a smaller gain


class Estimate(NamedTuple):
    choice: Choice
    seconds: float
    bound: str


def best_estimate(problem: Problem, device: Device) -> Estimate:
    """The first of `rank`, found without finishing the estimates that cannot win."""
    least = math.inf
    for cost, shape, swapped, splits in _options(problem, device, every_kernel=False):
        cycles = cost.cycles(shape, splits, least)
        if cycles[0] < least and (score := cycles[0] * _margin(cost, splits)) < least:
            least, best = score, (cost, swapped, splits, cycles)
    return _estimate(*best)


def rank(problem: Problem, device: Device, every_kernel: bool = False) -> list[Estimate]:
    """Every choice, best first. `every_kernel` looks beyond the problem's own twelve."""
    options = [
        (cost, swapped, splits, cost.cycles(shape, splits))
        for cost, shape, swapped, splits in _options(problem, device, every_kernel)
    ]
    options.sort(key=lambda option: option[3][0] * _margin(option[0], option[2]))
    return [_estimate(*option) for option in options]


def tuned_choice(problem: Problem, device: Device) -> Choice | None:
    return table_in_use(device).find(problem)


def _margin(cost: KernelCost, splits: int) -> float:
    return WORKSPACE_MARGIN if splits != 1 and cost.config.split == "stream" else 1.0


def _estimate(cost: KernelCost, swapped: bool, splits: int, cycles: tuple[float, ...]) -> Estimate:
    bound = BOUNDS[cycles.index(max(cycles[1:]), 1) - 1]
    return Estimate(Choice(cost.config, swapped, splits), cycles[0] / cost.device.clock_hz, bound)


def _options(
    problem: Problem, device: Device, every_kernel: bool
) -> Iterator[tuple[KernelCost, Shape, bool, int]]:
    # Tiles leave row by row, so a column-major output is computed as its transpose.
    signature = problem.signature()
    fixed = signature.gated or signature.groups
    if swapped := signature.groups == "n" if fixed else signature.out_major == "m":
        problem = problem.swapped()
        signature = problem.signature()
    shape = Shape.of(problem)
    on_lines = None if every_kernel else shape.alignment == LINE

    if signature.a_aligned and signature.b_aligned:
        # Likely winners go first, so that the estimates after them can be cut short.
        kernels = _kernels(signature, on_lines, device, few_rows=False)
        for cost in kernels if shape.m * shape.n < device.sms * 128 * 64 else reversed(kernels):
            yield cost, shape, swapped, 1
            if cost.config.split == "stream":
                for splits in _stream_splits(cost, shape):
                    yield cost, shape, swapped, splits
        if shape.m > 128 or fixed:
            return

    # With few rows it is b, the weight, that should fill wgmma's 64.
    turned = Shape(shape.n, shape.m, *shape[2:])
    for cost in _kernels(signature.swapped(), on_lines, device, few_rows=True):
        for splits in _cluster_splits(cost, turned):
            yield cost, turned, not swapped, splits


@functools.cache
def _kernels(
    signature: Signature, on_lines: bool | None, device: Device, few_rows: bool
) -> list[KernelCost]:
    """From the smallest tile to the largest."""
    lists = {
        True: candidates.ON_LINES,
        False: candidates.ACROSS_LINES,
        None: candidates.EVERY_KERNEL,
    }
    specs = dict.fromkeys(
        KernelSpec(signature, candidates.adapted(config, signature))
        for config in (*lists[on_lines], *candidates.BY_THREADS)
        if (config.split == "cluster") == few_rows and device.clusters[config.multicast - 1]
    )
    costs = [KernelCost(spec, device) for spec in specs if not spec.misfit]
    return sorted(costs, key=lambda cost: cost.kilos)


def _stream_splits(cost: KernelCost, shape: Shape) -> list[int]:
    """Equal parts of each of the last wave's tiles; and even shares, if those leave SMs idle."""
    shared = cost.tiles(shape) % cost.resident
    if shared * shape.k < LEAST_SHARE * cost.resident * cost.config.tile_k:
        return []
    parts, idle = divmod(cost.resident, shared)
    return [parts] * (parts > 1) + [0] * (16 * idle > cost.resident)


def _cluster_splits(cost: KernelCost, shape: Shape) -> list[int]:
    """The largest clusters that fit at one block an SM and at the kernel's own count; 2; and 1."""
    tiles, steps = cost.tiles(shape), -(-shape.k // cost.config.tile_k)
    sizes = [size for size in CLUSTER_SIZES if size <= steps and cost.device.clusters[size - 1]]
    fitting = (
        next((size for size in sizes if tiles <= cost.device.clusters[size - 1] * blocks), 1)
        for blocks in (1, cost.config.blocks_per_sm)
    )
    return list(dict.fromkeys((*fitting, *sizes[-1:], 1)))
