"""How long each of many plans will take, all worked out at once.

A block takes its steps along K at the pace of whichever resource is slowest, so padding and a
part-filled last wave count in full. The whole GPU adds three more limits. These seven times combine
in a soft maximum, and what nothing overlaps is added. `python -m cutegemm.bench.calibrate` fits
the constants.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cutegemm.planning.device import Device
from cutegemm.planning.plan import Choice
from cutegemm.planning.problem import Operand, Problem
from cutegemm.planning.spec import ITEM_BYTES, KernelSpec

LINE = 128  # bytes, in L2
SECTOR = 32
BOUNDS = (
    "tensor cores",
    "an SM's loads",
    "an SM's stores",
    "the producer",
    "memory",
    "L2",
    "power",
    "fixed costs",
)


class Constants(NamedTuple):
    """In SM cycles, unless they are factors. A row is 128 bytes; a kilo is 1024 sums."""

    wgmma: float  # factors on the tensor cores' own cycles: cooperative,
    alone: float  # more with one consumer,
    in_turns: float  # ping-pong,
    c_in_turns: float  # more when that gives up a stage for c,
    promoting: float  # and more when FP8 sums are promoted,
    promoting_alone: float  # which is worse with one consumer
    epilogue: float  # a kilo, between cooperative tiles
    c_wait: float  # and for each tile's c, less the time that its main loop takes
    store: float  # a kilo, however well it is hidden
    narrow_store: float  # more for each further piece of a row's 128 bytes
    narrow_c: float  # and again if c comes in such pieces
    activation: float  # factors by which these lengthen an epilogue
    strided: float
    split_store: float  # factors on stores, the last epilogue and writes when rows split sectors
    split_last: float
    row: float  # landing in shared memory
    own_across_sectors: float  # more for one that the SM asks for itself, if it straddles sectors
    thread_row: float  # loaded by threads instead
    latency: float  # of a load, shared by the steps in flight
    thread_latency: float  # the same for threads, which load one step at a time
    step: float  # of the producer's loop
    read: float  # factors on bytes over the memory's bandwidth: an operand's first reader,
    reread: float  # each further cluster that reads it,
    readers: float  # up to this many,
    write: float  # the output,
    workspace: float  # and stream-K's sums
    idle: (
        float  # by which memory is slower with all SMs idle; it goes with the square of their share
    )
    l2_row: float  # an SM's share of the rows that L2 is asked for,
    across_lines: float  # more if they straddle its lines,
    across_sectors: float  # and its sectors
    few_rows: float  # added to an operand's
    power: float  # factor on the cycles of the real FLOPs, spread over all SMs,
    padded_power: float  # and on those of the padded FLOPs
    launch: float
    cluster_start: float  # more for a cluster,
    large_cluster: float  # and again for one of 8 blocks
    reduction: float  # stream-K's second kernel
    last_epilogue: float  # a kilo
    one_consumer: float  # factor by which an epilogue is longer if one consumer has it all
    cluster_round: float  # of non-persistent blocks
    cluster_block: float  # each further block that sums are read from
    cluster_kilo: float


CONSTANTS_FILE = Path(__file__).with_name("constants.json")
FITTED = Constants(**json.loads(CONSTANTS_FILE.read_text()))


class Shape(NamedTuple):
    """What the model needs of a problem, whichever the kernel. For a fit, each is an array."""

    m: Any
    n: Any  # of sums: a gated product has two for each output
    k: Any  # in rows
    batch: Any
    ragged: Any  # the part of a tile by which unknown groups overhang, on average

    @staticmethod
    def of(problem: Problem) -> "Shape":
        """Groups count as a batch of their mean size."""
        m, n, k = map(float, problem[:3])
        batch, ragged = float(problem.batch[0] * problem.batch[1]), 0.0
        if problem.groups == "m":
            batch = min(batch, m)
            m, ragged = m / batch, 0.5 * (batch > 1)
        elif problem.groups == "k":
            k /= batch
        rows = k * ITEM_BYTES[problem.a.dtype] / LINE
        return Shape(m, n * (1 + problem.gated), rows, batch, ragged)


class Straddling(NamedTuple):
    """Whether rows in memory straddle what L2 works in. For a fit, each is an array."""

    lines: Any  # the operands' rows
    sectors: Any
    out_sectors: Any

    @staticmethod
    def of(problem: Problem) -> "Straddling":
        a, b, out = map(_row_alignment, problem[4:7])
        return Straddling(a < LINE or b < LINE, a < SECTOR or b < SECTOR, out < SECTOR)


def _row_alignment(operand: Operand) -> int:
    pitch = max(operand.strides[:2])
    return LINE if pitch <= 1 else math.gcd(pitch * ITEM_BYTES[operand.dtype], LINE)


class Traits(NamedTuple):
    """What the model needs of a plan, whichever the shape: an array of each, for many plans.

    M and N are the problem's, also for a kernel that computes its transpose.
    """

    tile_m: Any
    tile_n: Any
    cluster_m: Any
    cluster_n: Any
    depth: Any  # of a step, in rows
    stages: Any
    resident: Any  # clusters, at one block an SM
    blocks_per_sm: Any
    tensor_cycles: Any  # of a step, at the tensor cores' full rate
    alone: Any  # one consumer
    pingpong: Any
    promotes: Any
    boxes_m: Any  # that a row of the tile takes
    boxes_n: Any
    threads_m: Any  # whether threads load the operand
    threads_n: Any
    cluster_epilogue: Any
    cluster_splits: Any
    stream_splits: Any  # the most parts of a last wave's tile
    even_shares: Any
    activated: Any
    strided: Any
    chunk_bytes: Any  # of a row that is stored at once
    out_bytes: Any  # for each sum
    c_bytes: Any

    @staticmethod
    def of(plans: Sequence[tuple[KernelSpec, Choice]], device: Device) -> "Traits":
        """A choice's `swapped` here says whether it is so beside the shape's M and N."""
        rows = [_traits(spec, choice, device) for spec, choice in plans]
        return Traits(*np.array(rows, dtype=float).reshape(-1, len(Traits._fields)).T.copy())


def _traits(spec: KernelSpec, choice: Choice, device: Device) -> Traits:
    config, signature = spec.config, spec.signature
    m, n = (1, 0) if choice.swapped else (0, 1)
    tile, cluster = (config.tile_m, config.tile_n), (config.cluster_m, config.cluster_n)
    aligned, majors = (
        (signature.a_aligned, signature.b_aligned),
        (signature.a_major, signature.b_major),
    )
    # An operand that is not K-major comes in boxes as narrow as its swizzle.
    boxes = [1 if majors[x] == "k" else 64 / spec.piece_rows[x] for x in (0, 1)]
    # A narrow wgmma waits for shared memory, not for the tensor cores.
    columns = max(config.tile_n, 32 + config.tile_n / 2)
    depth, out_bytes = config.tile_k * signature.item_bytes / LINE, ITEM_BYTES[signature.out_dtype]
    cluster_splits = choice.splits if config.split == "cluster" else 1
    streams = config.split == "stream" and choice.splits != 1
    return Traits(
        tile_m=tile[m],
        tile_n=tile[n],
        cluster_m=cluster[m],
        cluster_n=cluster[n],
        depth=depth,
        stages=config.stages,
        resident=device.clusters[config.multicast * cluster_splits - 1],
        blocks_per_sm=config.blocks_per_sm,
        tensor_cycles=2 * config.tile_m * columns * 64 * depth / device.flops_per_cycle,
        alone=config.consumers == 1,
        pingpong=config.pingpong,
        promotes=signature.promotes,
        boxes_m=boxes[m],
        boxes_n=boxes[n],
        threads_m=not aligned[m],
        threads_n=not aligned[n],
        cluster_epilogue=config.split == "cluster",
        cluster_splits=cluster_splits,
        stream_splits=(choice.splits or device.sms) if streams else 1,
        even_shares=streams and choice.splits == 0,
        activated=signature.activated / signature.parts,
        strided=spec.epilogue == "strided",
        chunk_bytes=spec.chunk_n * out_bytes if spec.epilogue == "tma" else LINE,
        out_bytes=out_bytes * signature.outputs / signature.parts,
        c_bytes=ITEM_BYTES.get(signature.c_dtype or "", 0),
    )


class Model:
    """Some plans on one device, with all that no size changes worked out."""

    def __init__(self, t: Traits, rows: Straddling, device: Device, c: Constants = FITTED) -> None:
        self.traits, self.constants = t, c
        self.cycles_per_byte = device.clock_hz / device.memory_bytes_per_second
        kilos, blocks = t.tile_m * t.tile_n / 1024, t.cluster_m * t.cluster_n
        self.tile, cluster = np.stack([t.tile_m, t.tile_n]), np.stack([t.cluster_m, t.cluster_n])
        self.units = np.stack([*self.tile * cluster, *self.tile, t.depth * t.cluster_splits])
        self.share = np.where(t.even_shares, 2.0**-20, 1.0)  # of a worker: the least that counts
        self.sms_share = blocks * t.cluster_splits / device.sms

        has_c, streams = t.c_bytes > 0, t.stream_splits > 1
        rate = np.where(t.pingpong, c.in_turns + c.c_in_turns * has_c, c.wgmma + c.alone * t.alone)
        pause = t.promotes * np.where(t.alone, c.promoting_alone, c.promoting)
        self.step = t.tensor_cycles * (rate + pause)
        self.producer = c.step / t.blocks_per_sm

        epilogue = kilos * (t.out_bytes / 2 + c.activation * t.activated + c.strided * t.strided)
        by_team = epilogue * (1 + c.one_consumer * (t.pingpong + t.alone))
        exposed = t.pingpong + t.cluster_epilogue == 0
        self.between = c.epilogue * by_team * exposed
        self.c_wait = c.c_wait * has_c * exposed if has_c.any() else None
        a_kilo = c.store + (c.narrow_store + c.narrow_c * has_c) * (LINE / t.chunk_bytes - 1)
        self.stores = epilogue * a_kilo * (1 + c.split_store * rows.out_sectors)

        threads, boxes = np.stack([t.threads_m, t.threads_n]), np.stack([t.boxes_m, t.boxes_n])
        by_tma = c.row * boxes + c.own_across_sectors * rows.sectors / cluster[::-1]
        self.row = t.depth * np.where(threads, c.thread_row, by_tma)
        self.latency = np.where(threads.any(0), c.thread_latency, c.latency / t.stages)

        self.output = (t.c_bytes + t.out_bytes * c.write) / LINE
        self.l2_row = (
            c.l2_row + c.across_lines * rows.lines + c.across_sectors * rows.sectors
        ) / device.sms
        self.padded_power = c.padded_power * t.tile_m * t.tile_n
        self.sum_cycles = 128 / device.flops_per_cycle / device.sms  # a row deep

        launch = c.launch + c.cluster_start * (blocks > 1) + c.large_cluster * (blocks > 4)
        last_epilogue = c.last_epilogue * by_team * (1 + c.split_last * rows.out_sectors)
        self.ends = launch + last_epilogue + c.reduction * streams
        self.slot = c.workspace * streams * 4096 * kilos * blocks * self.cycles_per_byte
        a_round = (
            c.cluster_round + c.cluster_block * (t.cluster_splits - 1) + c.cluster_kilo * kilos
        )
        self.round = t.cluster_epilogue * a_round

    def cycles(self, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        """Each plan's total, and a row for each of BOUNDS.

        Planning waits for this, and each operation on arrays takes about a microsecond.
        """
        t, c, (m, n, k, batch, ragged) = self.traits, self.constants, shape
        sizes = np.array((m, n, m, n, k), dtype=float).reshape(5, -1)
        exact = sizes / self.units
        counts = np.ceil(exact)
        if isinstance(ragged, np.ndarray) or ragged:
            counts[0:3:2] = np.where(ragged, np.maximum(exact[0:3:2] + ragged, 1), counts[0:3:2])
        down, across, blocks_m, blocks_n, steps = counts

        # The busiest SM's tiles and steps.
        tiles = down * across * batch
        waves = np.ceil(tiles / t.resident)
        before_last = waves - 1.0
        last = tiles - before_last * t.resident
        parts = np.minimum(np.floor(t.resident / last / self.share) * self.share, t.stream_splits)
        own_steps = before_last * steps + np.ceil(steps / parts)

        between = self.between
        if self.c_wait is not None:
            between = between + np.maximum(self.c_wait - steps * self.step, 0)
        tensor = own_steps * self.step + before_last * between
        rows = np.minimum(sizes[:2], self.tile) * self.row
        loads = own_steps * (rows[0] + rows[1] + self.latency / np.minimum(waves, t.blocks_per_sm))

        # Each column of clusters reads all of a, and each row all of b.
        readers, depth = np.minimum(counts[:2], c.readers), k * batch
        traffic = readers[1] * (c.reread * m * depth) + readers[0] * (c.reread * n * depth)
        traffic += self.output * (m * n * batch) + (c.read - c.reread) * (m + n) * depth
        idle = 1.0 - tiles * steps / own_steps * self.sms_share
        per_row = LINE * self.cycles_per_byte
        memory = traffic * (idle * idle * (c.idle * per_row) + per_row)
        # A short operand crowds into few of L2's slices.
        a_row = self.l2_row * depth
        l2 = across * ((m + c.few_rows) * a_row) + down * ((n + c.few_rows) * a_row)
        power = (blocks_m * blocks_n * self.padded_power + c.power * m * n) * (
            depth * self.sum_cycles
        )

        fixed = self.ends + last * (parts + t.even_shares) * self.slot
        fixed += np.ceil(waves / t.blocks_per_sm) * self.round
        stores, producer = before_last * self.stores, own_steps * self.producer
        times = np.array((tensor, loads, stores, producer, memory, l2, power, fixed))
        cubes = times[:-1] * times[:-1] * times[:-1]
        return np.cbrt(np.sqrt(np.add.reduce(cubes * cubes))) + fixed, times


def copy_seconds(elements: int, device: Device) -> float:
    """A padded copy by torch: a launch, and about half the memory's bandwidth."""
    return 2.2e-6 + 4 * elements / (0.48 * device.memory_bytes_per_second)
