"""The bounded set of kernels that serves every shape.

Each list was chosen as a set, as DietCode does (Zheng et al., MLSys 2022): many kernels were raced
on hundreds of shapes, and those that were missed least were dropped. A kernel pads only at the edge
of its last tiles, and runs in any shape of cluster. A stream-K kernel also runs with no split.
"""

from dataclasses import replace
from functools import partial

from cutegemm.planning.problem import Problem
from cutegemm.planning.spec import KernelConfig, KernelSpec, Signature

_solo = partial(KernelConfig, consumers=1, tile_k=128)
_few_rows = partial(_solo, split="cluster", blocks_per_sm=2)

# A tile of many widths makes two kernels, since the width can lie along N or along M.
PLAIN = (
    _few_rows(64, 16, stages=5),
    _solo(64, 32, stages=8),
    _solo(64, 128, stages=4, split="stream", narrowest=8),
    KernelConfig(128, 128, stages=6, split="stream", narrowest=32),
    KernelConfig(128, 192, stages=5, pingpong=True, narrowest=96),
    KernelConfig(128, 256, stages=4, split="stream", narrowest=136),
    KernelConfig(192, 192, stages=4, consumers=3, narrowest=88),
)

# Only the tuner tries these.
FURTHER = (
    KernelConfig(128, 192, stages=4, split="stream", narrowest=72),
    KernelConfig(192, 128, stages=5, consumers=3, split="stream", narrowest=32),
    KernelConfig(256, 128, stages=4, split="stream", narrowest=64),
)

PROMOTED = (
    _few_rows(64, 16, stages=5),
    _solo(64, 32, stages=8),
    _solo(64, 48, stages=7),
    _solo(64, 64, stages=6, split="stream"),
    _solo(64, 128, stages=4),
    KernelConfig(128, 64, stages=8, split="stream"),
    KernelConfig(128, 96, stages=7),
    KernelConfig(128, 128, stages=6, split="stream"),
    KernelConfig(128, 160, stages=5),
    KernelConfig(128, 192, stages=4),
    KernelConfig(192, 128, stages=5, consumers=3, split="stream"),
    KernelConfig(256, 128, stages=4, split="stream"),
)

# Half of a gated tile's width is the output's, which leaves fastest in rows of 128 bytes.
GATED = (
    _solo(64, 32, stages=8),
    _solo(64, 64, stages=6),
    _solo(64, 128, stages=4),
    KernelConfig(128, 64, stages=8),
    KernelConfig(128, 128, stages=6),
    KernelConfig(128, 256, stages=4),
    KernelConfig(128, 192, stages=5, pingpong=True),
    KernelConfig(192, 128, stages=5, pingpong=True),
)

GROUPED = (
    *GATED,
    KernelConfig(128, 192, stages=5),
    KernelConfig(256, 128, stages=4),
)

BY_THREADS = (
    _few_rows(64, 16, stages=3, tile_k=64, blocks_per_sm=3, thread_loads=True),
    _few_rows(64, 64, stages=3, tile_k=64, thread_loads=True),
)

LISTS = {
    "plain": (*PLAIN, *BY_THREADS),
    "tuned": (*PLAIN, *FURTHER, *BY_THREADS),
    "promoted": PROMOTED,
    "gated": GATED,
    "grouped": GROUPED,
}


def list_for(problem: Problem, every_kernel: bool = False) -> str:
    if problem.gated or problem.groups:
        return "gated" if problem.gated else "grouped"
    return "promoted" if problem.promotes else "tuned" if every_kernel else "plain"


def orientations(config: KernelConfig) -> tuple[bool, ...]:
    """Whether it runs with its operands swapped. With few rows the weight should fill wgmma's 64."""
    return (True,) if config.split == "cluster" else (False, True) if config.narrowest else (False,)


def adapted(config: KernelConfig, signature: Signature) -> KernelConfig:
    """The member of a list as it serves this kind of product."""
    if config.split != "cluster" and not signature.suits_tma:  # a column for each lane
        config = replace(config, tile_n=config.tile_n + -config.tile_n % (32 * signature.parts))
    if config.accumulators == 192 and signature.c_dtype is not None and signature.suits_tma:
        config = replace(config, stages=4)  # room for c to arrive early is worth more than a fifth
    config = replace(config, tile_k=config.tile_k * 2 // signature.item_bytes)
    while not KernelSpec(signature, config).fits_shared_memory and config.stages > 2:
        config = replace(config, stages=config.stages - 1)
    return config
