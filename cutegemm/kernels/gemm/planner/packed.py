"""Chooses the kernel and the split of K for a packed weight, whose time is that of reading it."""

from cutegemm.kernels.gemm.config import KernelConfig
from cutegemm.kernels.gemm.plan import Choice, spec_for
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.kernels.gemm.signature import Signature
from cutegemm.kernels.parts.hardware import ceil_div
from cutegemm.runtime.device import Device

MOST_ROWS = 512  # of the activations. With more, unpacking the weight once is faster.

# The weight's rows, the activations' rows, the depth of a step, and the blocks on an SM.
TILES = ((64, 16, 256, 3), (64, 64, 128, 2), (128, 128, 128, 1))
MOST_STAGES = 6
SPLITS = (1, 2, 3, 4, 6, 8)
START_DEPTH = 512  # a block's start and end take about as long as so much of K


def list_packed(signature: Signature) -> list[KernelConfig]:
    """Give each tile the most stages that fit."""
    found = []
    for rows, tokens, depth, blocks in TILES:
        shape = {"tile_k": depth, "consumers": rows // 64, "blocks_per_sm": blocks}
        configs = (
            KernelConfig(rows, tokens * signature.parts, stages, split="cluster", **shape)  # type: ignore[arg-type]
            for stages in range(MOST_STAGES, 1, -1)
        )
        found += [x for x in configs if not spec_for(signature, x, True).misfit][:1]
    return found


def choose_packed(problem: Problem, device: Device) -> Choice:
    signature = problem.signature()
    matrices = problem.batch[0] * problem.batch[1]
    if problem.groups:
        matrices = min(matrices, problem.m)
    rows = ceil_div(problem.m, matrices) if problem.groups else problem.m
    *narrow, widest = list_packed(signature)
    config = next((x for x in narrow if x.tile_n >= rows * signature.parts), widest)
    across = ceil_div(rows * signature.parts, config.tile_n)
    tiles, steps = (
        matrices * across * ceil_div(problem.n, config.tile_m),
        ceil_div(problem.k, config.tile_k),
    )

    def busiest(splits: int) -> float:
        """Return the busiest SM's part of K. Blocks on one SM hide each other's ends."""
        blocks = ceil_div(tiles, device.clusters[splits - 1])
        ends = ceil_div(blocks, config.blocks_per_sm) * START_DEPTH
        alone = 1.5 if blocks == 1 < config.blocks_per_sm else 1  # too few loads are in flight
        return blocks * ceil_div(steps, splits) * config.tile_k * alone + ends

    return Choice(config, True, min((x for x in SPLITS if device.clusters[x - 1]), key=busiest))
