"""The bounded set of kernels that serves every shape.

NARROW and WIDE were each chosen as a set, as DietCode does (Zheng et al., MLSys 2022): a greedy
search among thirty tiles raced on 400 shapes, then a swap or two to serve common models' layers.
A kernel pads only at the edge of its last tiles, and runs in any shape of cluster. A stream-K
kernel also runs with no split.
"""

from dataclasses import replace
from functools import partial

from cutegemm.planning.problem import Problem
from cutegemm.planning.spec import KernelConfig, KernelSpec, Signature

WIDE_FROM = 2048  # columns

_solo = partial(KernelConfig, consumers=1, tile_k=128)
_few_rows = partial(_solo, split="cluster", blocks_per_sm=2)  # runs with its operands swapped

_EITHER = (
    _few_rows(64, 16, stages=5),
    _solo(64, 32, stages=8),
    _solo(64, 64, stages=6, split="stream"),
    KernelConfig(128, 128, stages=6, split="stream"),
    KernelConfig(128, 192, stages=5, pingpong=True),
    KernelConfig(192, 192, stages=4, consumers=3),
    KernelConfig(256, 128, stages=4, split="stream"),
)

NARROW = (
    *_EITHER,
    _solo(64, 96, stages=5),
    _solo(64, 128, stages=4),
    KernelConfig(128, 96, stages=7),
    KernelConfig(128, 160, stages=5),
    KernelConfig(128, 192, stages=4),
)

WIDE = (
    *_EITHER,
    _solo(64, 48, stages=7),
    KernelConfig(128, 64, stages=8, split="stream"),
    KernelConfig(128, 112, stages=7),
    KernelConfig(128, 144, stages=6),
    KernelConfig(192, 128, stages=5, consumers=3, split="stream"),
)

# Half of a gated tile's width is the output's, which leaves fastest in rows of 128 bytes.
GATED = (
    _solo(64, 32, stages=8),
    _solo(64, 64, stages=6),
    _solo(64, 128, stages=4),
    KernelConfig(128, 64, stages=8),
    KernelConfig(128, 128, stages=6),
    KernelConfig(128, 256, stages=4),
    KernelConfig(192, 128, stages=5, pingpong=True),
)

GROUPED = (
    *GATED,
    KernelConfig(128, 192, stages=5),
    KernelConfig(128, 192, stages=5, pingpong=True),
    KernelConfig(256, 128, stages=4),
)

BY_THREADS = (
    _few_rows(64, 16, stages=3, tile_k=64, blocks_per_sm=3, thread_loads=True),
    _few_rows(64, 64, stages=3, tile_k=64, thread_loads=True),
)

LISTS = {
    "narrow": (*NARROW, *BY_THREADS),
    "wide": (*WIDE, *BY_THREADS),
    "either": tuple(dict.fromkeys((*NARROW, *WIDE, *BY_THREADS))),
    "gated": GATED,
    "grouped": GROUPED,
}


def list_for(problem: Problem, every_kernel: bool = False) -> str:
    if problem.gated or problem.groups:
        return "gated" if problem.gated else "grouped"
    return "either" if every_kernel else "wide" if problem.n >= WIDE_FROM else "narrow"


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
