"""The bounded set of kernels that serves every shape.

Each list was chosen as a set, as DietCode does (Zheng et al., MLSys 2022), from some sixty
configurations raced on 300 shapes. ACROSS_LINES is the best twelve that a greedy search found.
ON_LINES gives up about 1% against its best twelve, to serve common models' layers better.
A kernel pads only at the edge of its last tiles. A stream-K kernel also runs with no split.
"""

from dataclasses import replace
from functools import partial

from cutegemm.planning.spec import KernelConfig, KernelSpec, Signature

_solo = partial(KernelConfig, consumers=1, tile_k=128)
_few_rows = partial(_solo, split="cluster", blocks_per_sm=2)  # runs with its operands swapped

_EITHER = (
    _few_rows(64, 16, stages=5),
    _solo(64, 32, stages=8),
    _solo(64, 64, stages=6, cluster_m=2, split="stream"),
    KernelConfig(128, 64, stages=8, cluster_n=2, split="stream"),
    KernelConfig(192, 96, stages=6, cluster_n=2, pingpong=True),
    KernelConfig(256, 128, stages=4, cluster_n=2, split="stream"),
)

ON_LINES = (
    *_EITHER,
    _solo(64, 48, stages=7),
    _solo(64, 128, stages=4),
    KernelConfig(128, 128, stages=6, cluster_m=2, split="stream"),
    KernelConfig(128, 144, stages=5),
    KernelConfig(128, 192, stages=4),
    KernelConfig(128, 192, stages=5, cluster_m=2, pingpong=True),
)

# A row that straddles L2's 128-byte lines costs two requests, so these multicast more.
ACROSS_LINES = (
    *_EITHER,
    _few_rows(64, 32, stages=4),
    _solo(64, 64, stages=6, cluster_n=2),
    KernelConfig(128, 128, stages=6, cluster_m=2, cluster_n=2),
    KernelConfig(128, 192, stages=4, cluster_m=2),
    KernelConfig(192, 128, stages=5, cluster_n=2, pingpong=True),
    KernelConfig(192, 192, stages=4, consumers=3, cluster_m=2),
)

BY_THREADS = (
    _few_rows(64, 16, stages=3, tile_k=64, blocks_per_sm=3, thread_loads=True),
    _few_rows(64, 64, stages=3, tile_k=64, thread_loads=True),
)

EVERY_KERNEL = tuple(dict.fromkeys((*ON_LINES, *ACROSS_LINES, *BY_THREADS)))


def adapted(config: KernelConfig, signature: Signature) -> KernelConfig:
    """The member of a list as it serves this kind of product."""
    if config.split != "cluster":
        if signature.gated or signature.groups:
            config = replace(config, split="none")
        multiple = (16 if signature.suits_tma else 32) * signature.parts  # strided: a column a lane
        config = replace(config, tile_n=config.tile_n + -config.tile_n % multiple)
    if config.accumulators == 192 and signature.c_dtype is not None and signature.suits_tma:
        config = replace(config, stages=4)  # room for c to arrive early is worth more than a fifth
    config = replace(config, tile_k=config.tile_k * 2 // signature.item_bytes)
    while not KernelSpec(signature, config).fits_shared_memory and config.stages > 2:
        config = replace(config, stages=config.stages - 1)
    return config
