"""A choice of kernel and split, worked out for one problem on one device."""

import functools
from typing import NamedTuple

from cutegemm.kernels.gemm.config import KernelConfig
from cutegemm.kernels.gemm.copies import FloatCopy
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.kernels.gemm.signature import Signature
from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.kernels.parts.schedule import EVICT_FIRST, EVICT_NORMAL, Schedule
from cutegemm.runtime.device import MAX_CLUSTER, Device

LIST_FIELDS = 5  # int32s of a tile, in a grouped product's list
BAND_ROWS = 2048  # a wave of 132 large tiles is then about square, which needs the fewest bytes
PREFETCHED_BYTES = 2**23  # the least of an operand whose start is fetched early


class Choice(NamedTuple):
    """What the planner or the tuner decides. All else in a plan follows from it.

    A tile's K is cut into up to `splits` parts. With stream-K that goes for the tiles of the last
    wave only, and 0 deals their steps evenly to all the workers instead. `width` is one of the
    kernel's widths, or 0 for the widest.
    """

    config: KernelConfig
    swapped: bool = False
    splits: int = 1
    width: int = 0


class CachePolicies(NamedTuple):
    a: int
    b: int
    out: int


class Geometry(NamedTuple):
    """The sizes that a launch passes beside its addresses. Repeated calls reuse one record."""

    sizes: tuple  # M, N, K and the two batch modes, then any `Problem.joins`
    strides: tuple  # of a, b, out, the terms' tensors and the block scales
    schedule: Schedule
    policies: CachePolicies
    image: tuple = ()  # a convolution's `Walk`


class Plan(NamedTuple):
    """A spec, which is compiled, and a schedule, which is not."""

    problem: Problem
    spec: KernelSpec
    swapped: bool
    schedule: Schedule
    policies: CachePolicies
    listed_tiles: int  # the most that a grouped product's list can hold
    slots: int  # tiles of partial sums in stream-K's workspace

    @property
    def geometry(self) -> Geometry:
        problem = self.problem.swapped() if self.swapped else self.problem
        operands = (problem.a, problem.b, problem.out, *problem.loads, *problem.block_scales)
        sizes = (problem.m, problem.n, problem.k, *problem.batch, *problem.joins)
        strides, walk = tuple(x.strides for x in operands), problem.image and problem.image.walk()
        return Geometry(sizes, strides, self.schedule, self.policies, walk or ())

    @property
    def float_copy(self) -> FloatCopy | None:
        """The kernel that makes the operands' copies, if they have any and are float32."""
        a, b = self.problem.a, self.problem.b
        return (
            FloatCopy(self.problem.promotes)
            if a.dtype == "float32" and (a.copy or b.copy)
            else None
        )

    @property
    def partial_bytes(self) -> int:
        config, width = self.spec.config, self.schedule.width * self.spec.signature.parts
        return 4 * config.tile_m * width * config.multicast * self.slots

    @property
    def workspace_bytes(self) -> int:
        """The partial sums come first, and the list of tiles after them."""
        return self.partial_bytes + 4 * LIST_FIELDS * (self.listed_tiles and 1 + self.listed_tiles)

    def __str__(self) -> str:
        schedule = self.schedule
        width = schedule.width * self.spec.signature.parts
        words = [self.spec.config.describe(width, schedule.stages)]
        if self.swapped:
            words.append("operands swapped")
        if schedule.splits.value > 1:
            words.append(f"K split in a cluster of {schedule.splits.value}")
        if schedule.shared_tiles and self.listed_tiles:
            words.append(f"stream-K (up to {schedule.sharers.value} parts a tile)")
        elif schedule.shared_tiles:
            words.append(
                f"stream-K ({schedule.shared_tiles} tiles in {schedule.sharers.value} shares)"
            )
        return ", ".join(words)


def count_sharers(shared_tiles: int, steps: int, splits: int, resident: int) -> int:
    """Count the workers that share the last wave's tiles. The scheduler counts in 31 bits."""
    most = min(splits, resident // shared_tiles, steps) * shared_tiles if splits else resident
    return min(most, shared_tiles * steps) if shared_tiles * steps * resident < 2**31 else 0


def make_plan(problem: Problem, choice: Choice, device: Device) -> Plan:
    config, swapped, most_parts, width = choice
    spec, width = spec_for(problem.signature(), config, swapped), width or config.tile_n
    if width not in spec.widths:
        raise ValueError(f"{config} cannot be {width} wide: choose from {list(spec.widths)}")
    m, n, k, batch = problem[:4]
    if swapped:
        m, n = n, m
    groups, own_columns = spec.signature.groups, width // spec.signature.parts
    rows, columns = config.tile_m * config.cluster_m, own_columns * config.cluster_n
    down, across, steps = -(-m // rows), -(-n // columns), -(-k // config.tile_k)
    if groups == "m":  # the most that any offsets can make
        down, batch = min(m // rows + batch[0], m), (1, 1)
    elif groups == "n":  # the list counts the same way, with the groups' mode first
        down, across, batch = min(n // columns + batch[0], n), down, (1, 1)
    count = down * across * batch[0] * batch[1]
    resident = device.clusters[config.multicast - 1] * config.blocks_per_sm

    workers, splits, shared_tiles, sharers, slots = min(count, resident), 1, 0, 0, 0
    streams = config.split == "stream" and most_parts != 1
    if config.split == "cluster":
        workers, splits = count, max(1, min(most_parts, steps, MAX_CLUSTER))
    elif streams and groups:
        # Only the GPU knows the last wave. These are the most parts of a tile, and the most tiles.
        parts = min(most_parts or resident, steps, resident)
        if parts > 1 and count_sharers(resident, steps, 0, resident):
            workers, shared_tiles, sharers = resident, min(count, resident // 2), parts
            slots = resident + shared_tiles
    elif streams and count % resident:
        if sharers := count_sharers(count % resident, steps, most_parts, resident):
            workers, shared_tiles = max(workers, sharers), count % resident
            slots = sharers + shared_tiles - 1
    if groups == "k":  # the groups differ in depth, and the kernel cuts each into this many parts
        steps = max(splits, sharers)

    # An operand streams when all that need a part of it read it at the same time. It should not
    # push out of L2 what is used again, and its start is worth fetching early.
    all_shared, readers = shared_tiles == count, 2 if count <= resident else 1
    a_streams = all_shared or (across <= readers and m > 2 * n)
    b_streams = all_shared or (down <= readers and n > 2 * m)
    if groups:  # they differ in size, so only the weights of very small ones surely stream
        a_streams, b_streams = False, groups == "m" and 4 * m <= rows * problem.batch[0]
    if spec.signature.packing:
        a_streams = (n // problem.batch[0] if groups else n) <= columns
    if problem.image and problem.image.taps > 1:  # every tap reads it again
        a_streams, b_streams = a_streams and swapped, b_streams and not swapped
    policy = EVICT_NORMAL, EVICT_FIRST
    policies = CachePolicies(policy[a_streams], policy[b_streams], policy[groups is not None])
    size = spec.signature.item_bytes
    if spec.signature.joined is not None:  # its batch is one long weight
        m, n = (m, n * batch[0]) if spec.signature.joined else (m * batch[0], n)
    a_steps = a_streams and _prefetch_bytes(m * k * size, all_shared) // (config.tile_k * size)
    b_steps = b_streams and _prefetch_bytes(n * k * size, all_shared) // (config.tile_k * size)
    if spec.signature.packing:
        a_steps = 1
    schedule = Schedule.of(
        (down, across),
        batch,
        steps,
        workers,
        1 if n <= BAND_ROWS < m else BAND_ROWS // rows,  # a narrow matrix goes row by row
        width=own_columns,
        variant=spec.widths.index(width),
        stages=spec.stages(width),
        cluster=(config.cluster_m, config.cluster_n),
        splits=splits,
        shared_tiles=shared_tiles,
        sharers=sharers or 1,
        prefetch=(int(a_steps), int(b_steps)),
    )
    return Plan(problem, spec, swapped, schedule, policies, count if groups else 0, slots)


@functools.lru_cache(4096)
def spec_for(signature: Signature, config: KernelConfig, swapped: bool) -> KernelSpec:
    """Share one spec among all plans, since it remembers what it has worked out."""
    return KernelSpec(signature.swapped() if swapped else signature, config)


def _prefetch_bytes(operand_bytes: int, both_operands: bool) -> int:
    """Size a row's prefetch. The loads queue behind it, so it must fit the last kernel's tail."""
    if operand_bytes < PREFETCHED_BYTES:
        return 0
    return 512 if operand_bytes < 2**25 or both_operands else 1024
