"""The bounded set of kernels that serves every shape.

Each list was chosen as a set, as DietCode does (Zheng et al., MLSys 2022): many kernels were raced
on hundreds of shapes, and those that were missed least were dropped. A kernel pads only at the edge
of its last tiles, and runs in any shape of cluster. A stream-K kernel also runs with no split.
"""

from dataclasses import replace
from functools import partial

from cutegemm.kernels.gemm.config import KernelConfig
from cutegemm.kernels.gemm.plan import Choice
from cutegemm.kernels.gemm.signature import Signature
from cutegemm.kernels.gemm.spec import KernelSpec

_solo = partial(KernelConfig, consumers=1, tile_k=128)
_few_rows = partial(_solo, split="cluster", blocks_per_sm=2)


def _straight(*configs: KernelConfig) -> tuple[Choice, ...]:
    return tuple(Choice(config) for config in configs)


def _swapped(*configs: KernelConfig) -> tuple[Choice, ...]:
    """With the operands swapped, the tile's rows are the weight's, and its width lies along M."""
    return tuple(Choice(config, swapped=True) for config in configs)


_SMALL = (_solo(64, 128, stages=4, narrowest=8), KernelConfig(128, 128, stages=6, narrowest=32))
_LARGE = (
    KernelConfig(128, 192, stages=5, pingpong=True, narrowest=96),
    KernelConfig(128, 256, stages=4, split="stream", narrowest=136),
    KernelConfig(192, 192, stages=4, consumers=3, narrowest=88),
)
_TALL = KernelConfig(192, 128, stages=5, consumers=3, split="stream", narrowest=32)

# Being able to stream costs a short call 0.1 to 0.2 µs, so a small tile can only when swapped.
PLAIN = (
    *_straight(_solo(64, 32, stages=8), *_SMALL, *_LARGE),
    *_swapped(_few_rows(64, 16, stages=5), *(replace(x, split="stream") for x in _SMALL), *_LARGE),
)

# Only the tuner tries these.
FURTHER = (*_straight(_solo(64, 16, stages=8), _TALL), *_swapped(*_SMALL, _TALL))

PROMOTED = _swapped(_few_rows(64, 16, stages=5)) + _straight(
    _solo(64, 32, stages=8),
    _solo(64, 48, stages=7),
    _solo(64, 64, stages=6, split="stream"),
    _solo(64, 128, stages=4),
    KernelConfig(128, 64, stages=8, split="stream"),
    KernelConfig(128, 96, stages=7),
    KernelConfig(128, 128, stages=6, split="stream"),
    KernelConfig(128, 160, stages=5),
    KernelConfig(128, 192, stages=4, split="stream"),
    KernelConfig(192, 128, stages=5, consumers=3, split="stream"),
    KernelConfig(256, 128, stages=4, split="stream"),
)

# Half of a gated tile's width is the output's, which leaves fastest in rows of 128 bytes.
GATED = _straight(
    _solo(64, 32, stages=8),
    _solo(64, 64, stages=6),
    _solo(64, 128, stages=4),
    KernelConfig(128, 64, stages=8),
    KernelConfig(128, 128, stages=6),
    KernelConfig(128, 256, stages=4),
    KernelConfig(128, 192, stages=5, pingpong=True),
    KernelConfig(192, 128, stages=5, pingpong=True),
    _solo(64, 32, stages=8, split="cluster"),
    KernelConfig(128, 128, stages=6, split="stream"),
)

GROUPED = GATED + _straight(KernelConfig(128, 192, stages=5), KernelConfig(256, 128, stages=4))

# A layer of 64 filters is common, and would leave half of any large tile empty.
CONVOLUTION = (*PLAIN, Choice(KernelConfig(256, 64, stages=5, pingpong=True)))

# A step is two swizzles deep, and the accumulators are there three times over.
SPLIT_FLOATS = _swapped(_few_rows(64, 16, stages=5)) + _straight(
    _solo(64, 32, stages=8, split="cluster"),
    _solo(64, 64, stages=6),
    KernelConfig(128, 64, stages=4, tile_k=128),
    KernelConfig(128, 128, stages=3, tile_k=128, split="stream"),
)

# Summing columns, after a derivative, needs registers and time that larger tiles do not leave.
SUMMING = _straight(_SMALL[0], KernelConfig(128, 128, stages=5, pingpong=True))

BY_THREADS = _swapped(
    _few_rows(64, 16, stages=3, tile_k=64, blocks_per_sm=3, thread_loads=True),
    _few_rows(64, 64, stages=3, tile_k=64, thread_loads=True),
)

LISTS = {
    "plain": (*PLAIN, *BY_THREADS),
    "tuned": (*PLAIN, *FURTHER, *BY_THREADS),
    "promoted": PROMOTED,
    "gated": GATED,
    "grouped": GROUPED,
    "summing": SUMMING,
}


def list_for(signature: Signature, tuning: bool) -> tuple[Choice, ...]:
    if signature.splits_floats:
        return SPLIT_FLOATS[signature.gated :]
    if signature.gated or signature.groups:
        return GATED if signature.gated else GROUPED
    if signature.sums_taps:
        return CONVOLUTION
    if signature.reduces == "row":
        return SUMMING
    return PROMOTED if signature.promotes else LISTS["tuned" if tuning else "plain"]


def serving(member: Choice, signature: Signature) -> tuple[KernelSpec, bool]:
    """Adapt a list's member to this kind of product, and say whether it swaps the operands."""
    if member.swapped:
        spec = _adapted(member.config, signature.swapped())
        if spec.epilogue != "strided":  # which would write across the rows
            return spec, True
    return _adapted(member.config, signature), False


def _adapted(config: KernelConfig, signature: Signature) -> KernelSpec:
    if config.split != "cluster" and not signature.suits_tma:  # a column for each lane
        config = replace(config, tile_n=config.tile_n + -config.tile_n % (32 * signature.parts))
    if signature.reduces and config.split == "stream":
        config = replace(config, split="none")
    if config.accumulators == 192 and signature.count("tile") and signature.suits_tma:
        config = replace(config, stages=4)  # room for c to arrive early is worth more than a fifth
    config = replace(config, tile_k=config.tile_k * 2 // signature.item_bytes)
    while not KernelSpec(signature, config).fits_shared_memory and config.stages > 2:
        config = replace(config, stages=config.stages - 1)
    return KernelSpec(signature, config)
