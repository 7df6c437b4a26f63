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
    promoting: float  # and more when FP8 sums are promoted: by consumers of two bands,
    promoting_one_band: float  # of one,
    promoting_alone: float  # and by one consumer
    epilogue: float  # a kilo, between cooperative tiles
    tile: float  # and for each tile,
    tile_with_c: float  # more if it has to wait for c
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
    reduction: float  # stream-K's second kernel
    last_epilogue: float  # a kilo
    one_consumer: float  # factor by which an epilogue is longer if one consumer has it all
    k_tail: float  # a row that TMA fills with zeros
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
    across_lines: Any  # whether the operands' rows straddle L2's lines,
    across_sectors: Any  # and its sectors
    splits_sectors: Any  # the same for the output's rows

    @staticmethod
    def of(problem: Problem) -> "Shape":
        """Groups count as a batch of their mean size."""
        m, n, k, (inner, outer) = problem[:4]
        batch, ragged = inner * outer, 0.0
        if problem.groups == "m":
            batch = min(batch, m)
            m, ragged = m / batch, 0.5 * (batch > 1)
        elif problem.groups == "k":
            k /= batch
        alignment = min(_row_alignment(problem.a), _row_alignment(problem.b))
        return Shape(
            m,
            n * (1 + problem.gated),
            k * ITEM_BYTES[problem.a.dtype] / LINE,
            batch,
            ragged,
            alignment < LINE,
            alignment < SECTOR,
            _row_alignment(problem.out) < SECTOR,
        )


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
    bands: Any  # of 64 rows, for a consumer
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
    order = slice(None, None, -1 if choice.swapped else 1)
    majors = zip((signature.a_major, signature.b_major), spec.piece_rows, strict=True)
    depth = config.tile_k * signature.item_bytes / LINE
    cluster_splits = choice.splits if config.split == "cluster" else 1
    streams = config.split == "stream" and choice.splits != 1
    # A narrow wgmma waits for shared memory, not for the tensor cores.
    columns = max(config.tile_n, 32 + config.tile_n / 2)
    return Traits(
        *(config.tile_m, config.tile_n)[order],
        *(config.cluster_m, config.cluster_n)[order],
        depth,
        config.stages,
        device.clusters[config.multicast * cluster_splits - 1],
        config.blocks_per_sm,
        2 * config.tile_m * columns * 64 * depth / device.flops_per_cycle,
        config.consumers == 1,
        config.pingpong,
        signature.promotes,
        config.consumer_rows // 64,
        # An operand that is not K-major comes in boxes as narrow as its swizzle.
        *[1 if major == "k" else 64 / rows for major, rows in majors][order],
        *(not signature.a_aligned, not signature.b_aligned)[order],
        config.split == "cluster",
        cluster_splits,
        (choice.splits or device.sms) if streams else 1,
        streams and choice.splits == 0,
        signature.activated / signature.parts,
        spec.epilogue == "strided",
        spec.chunk_n * ITEM_BYTES[signature.out_dtype] if spec.epilogue == "tma" else LINE,
        ITEM_BYTES[signature.out_dtype] * signature.outputs / signature.parts,
        ITEM_BYTES.get(signature.c_dtype or "", 0),
    )


class Model:
    """Some plans on one device, with all that no shape changes worked out."""

    def __init__(self, t: Traits, device: Device, c: Constants = FITTED) -> None:
        self.traits, self.device, self.constants = t, device, c
        self.cycles_per_byte = device.clock_hz / device.memory_bytes_per_second
        kilos, blocks = t.tile_m * t.tile_n / 1024, t.cluster_m * t.cluster_n
        self.tile = np.stack([t.tile_m, t.tile_n])
        self.cluster_tile = self.tile * np.stack([t.cluster_m, t.cluster_n])
        self.step_rows = t.depth * t.cluster_splits
        self.share = np.where(t.even_shares, 2.0**-20, 1.0)  # of a worker: the least that counts

        has_c, streams = t.c_bytes > 0, t.stream_splits > 1
        rate = np.where(t.pingpong, c.in_turns + c.c_in_turns * has_c, c.wgmma + c.alone * t.alone)
        pause = np.where(
            t.alone, c.promoting_alone, np.where(t.bands > 1, c.promoting, c.promoting_one_band)
        )
        self.step = t.tensor_cycles * (rate + t.promotes * pause)
        extra = c.activation * t.activated + c.strided * t.strided
        epilogue = kilos * (t.out_bytes / 2 + extra)
        by_team = epilogue * (1 + c.one_consumer * (t.pingpong + t.alone))
        self.between = (c.epilogue * by_team + c.tile + c.tile_with_c * has_c) * (
            t.pingpong + t.cluster_epilogue == 0
        )
        self.stores = epilogue * (
            c.store + (c.narrow_store + c.narrow_c * has_c) * (LINE / t.chunk_bytes - 1)
        )
        self.producer = c.step / t.blocks_per_sm

        threads, boxes = np.stack([t.threads_m, t.threads_n]), np.stack([t.boxes_m, t.boxes_n])
        self.row = t.depth * np.where(threads, c.thread_row, c.row * boxes)
        self.own_row = (
            c.own_across_sectors
            * t.depth
            * (1 - threads)
            * self.tile[::-1]
            / self.cluster_tile[::-1]
        )
        self.latency = np.where(threads.any(0), c.thread_latency, c.latency / t.stages)
        self.output = (t.c_bytes + t.out_bytes * c.write) * self.cycles_per_byte
        self.padded_power = c.padded_power * t.tile_m * t.tile_n

        self.last = c.last_epilogue * by_team
        self.launch = c.launch + c.reduction * streams
        self.sms_share = blocks * t.cluster_splits / device.sms
        self.slot = c.workspace * streams * 4096 * kilos * blocks * self.cycles_per_byte
        a_round = (
            c.cluster_round + c.cluster_block * (t.cluster_splits - 1) + c.cluster_kilo * kilos
        )
        self.round = t.cluster_epilogue * a_round

    def cycles(self, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        """Each plan's total, and a row for each of BOUNDS.

        Planning waits for this, and each operation on arrays takes about a microsecond.
        """
        t, c, (m, n, k, batch, ragged, across_lines, across_sectors, splits_sectors) = (
            self.traits,
            self.constants,
            shape,
        )
        sides = np.array((m, n), dtype=float).reshape(2, -1)
        grid, blocks = np.ceil(sides / self.cluster_tile), np.ceil(sides / self.tile)
        if isinstance(ragged, np.ndarray) or ragged:
            for counts, tile in ((grid, self.cluster_tile), (blocks, self.tile)):
                counts[0] = np.where(ragged, np.maximum(m / tile[0] + ragged, 1), counts[0])
        inside, readers = np.minimum(sides, self.tile), grid[::-1]

        # The busiest SM's tiles and steps.
        tiles, steps = grid[0] * grid[1] * batch, np.ceil(k / self.step_rows)
        waves = np.ceil(tiles / t.resident)
        before_last = waves - 1
        last = tiles - before_last * t.resident
        parts = np.minimum(np.floor(t.resident / last / self.share) * self.share, t.stream_splits)
        own_steps = before_last * steps + np.ceil(steps / parts)

        times = np.empty((len(BOUNDS), len(waves)))
        tensor, loads, stores, producer, memory, l2, power, fixed = times
        np.add(own_steps * self.step, before_last * self.between, tensor)
        rows = inside * (self.row + self.own_row * across_sectors)
        np.multiply(
            own_steps, rows[0] + rows[1] + self.latency / np.minimum(waves, t.blocks_per_sm), loads
        )
        np.multiply(before_last, self.stores * (1 + c.split_store * splits_sectors), stores)
        np.multiply(own_steps, self.producer, producer)

        reads = np.minimum(readers, c.readers) * sides
        per_row = LINE * k * batch * self.cycles_per_byte
        once = (c.read - c.reread) * (m + n) * per_row
        output = self.output * (m * n * batch)
        idle = 1 - tiles * steps / own_steps * self.sms_share
        traffic = (reads[0] + reads[1]) * (c.reread * per_row) + once + output
        np.multiply(traffic, 1 + c.idle * idle * idle, memory)

        # A short operand crowds into few of L2's slices.
        share = k * batch / self.device.sms
        requests = readers * (sides + c.few_rows)
        a_row = c.l2_row + c.across_lines * across_lines + c.across_sectors * across_sectors
        np.multiply(requests[0] + requests[1], a_row * share, l2)
        sums = blocks[0] * blocks[1] * self.padded_power + c.power * m * n
        np.multiply(sums, share * 128 / self.device.flops_per_cycle, power)

        zero_fill = (inside[0] + inside[1]) * (steps * self.step_rows - k) * c.k_tail
        ends = self.launch + self.last * (1 + c.split_last * splits_sectors) + zero_fill
        np.add(
            ends + last * (parts + t.even_shares) * self.slot,
            np.ceil(waves / t.blocks_per_sm) * self.round,
            fixed,
        )
        squares = np.square(times[:-1])
        return (squares * squares * squares).sum(0) ** (1 / 6) + fixed, times


def copy_seconds(elements: int, device: Device) -> float:
    """A padded copy by torch: a launch, and about half the memory's bandwidth."""
    return 2.2e-6 + 4 * elements / (0.48 * device.memory_bytes_per_second)
