"""Chooses the kernel and the split of K for a packed weight, whose time is that of reading it."""

from cutegemm.kernels.gemm.config import KernelConfig
from cutegemm.kernels.gemm.plan import Choice, spec_for
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.kernels.gemm.signature import Signature
from cutegemm.kernels.parts.hardware import ceil_div
from cutegemm.runtime.device import Device

MOST_ROWS = 768  # of the activations. With more, unpacking the weight once is faster.
TILE_ROWS = 128  # of the weight: two consumers
MOST_STAGES = 6
SPLITS = (1, 2, 3, 4, 6, 7, 8)
START_DEPTH = 768  # a block's start and end take about as long as so much of K
LONE_BLOCK = 1.12  # how much slower a block is if its SM has room for another


def list_packed(signature: Signature) -> list[KernelConfig]:
    """List the tiles from the narrowest, each with the most stages that fit."""
    assert signature.packing is not None
    parts, found = signature.parts, []
    deep = 256 if signature.packing.bits * parts == 4 else 128  # so that a stage has about 16 KB
    for width, depth, blocks in ((16 * parts, deep, 2), (64, 128, 2), (128 * parts, 128, 1)):
        configs = (
            KernelConfig(TILE_ROWS, width, stages, depth, split="cluster", blocks_per_sm=blocks)
            for stages in range(MOST_STAGES, 1, -1)
        )
        found += [x for x in configs if not spec_for(signature, x, True).misfit][:1]
    return found


def choose_packed(problem: Problem, device: Device) -> Choice:
    """Groups count as a batch of their mean size."""
    signature, matrices = problem.signature(), problem.batch[0] * problem.batch[1]
    if problem.groups:
        matrices = min(matrices, problem.m)
    width = ceil_div(problem.m, matrices if problem.groups else 1) * signature.parts
    *narrow, widest = list_packed(signature)
    config = next((x for x in narrow if x.tile_n >= width), widest)
    tiles = matrices * ceil_div(width, config.tile_n) * ceil_div(problem.n, TILE_ROWS)
    steps = ceil_div(problem.k, config.tile_k)

    def busiest(splits: int) -> float:
        """Return the busiest SM's part of K. Blocks on one SM hide each other's ends."""
        blocks = ceil_div(tiles, device.clusters[splits - 1])
        if config.blocks_per_sm == 2:
            blocks = min(blocks, 2 * ceil_div(tiles, _paired_clusters(splits, device)))
        share = LONE_BLOCK if blocks < config.blocks_per_sm else blocks
        ends = ceil_div(blocks, config.blocks_per_sm) * START_DEPTH
        return share * ceil_div(steps, splits) * config.tile_k + ends

    return Choice(config, True, min((x for x in SPLITS if device.clusters[x - 1]), key=busiest))


def _paired_clusters(size: int, device: Device) -> int:
    """Estimate the clusters that fit with two blocks on an SM, where each needs half the SMs."""
    halves = {max(size // 2, 1), ceil_div(size, 2)}
    return 2 * min(half * device.clusters[half - 1] for half in halves) // size
