"""How long each of many plans will take, all worked out at once.

A block takes its steps along K at the pace of whichever resource is slowest, so padding and a
part-filled last wave count in full. The whole GPU adds three more limits. These seven times combine
in a soft maximum, and what nothing overlaps is added. `python -m cutegemm.bench.calibrate` fits
the constants.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cutegemm.planning.device import Device
from cutegemm.planning.traits import LINE, Shape, Straddling, Traits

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


class Model:
    """Some plans on one device, with all that no size changes worked out."""

    def __init__(self, t: Traits, rows: Straddling, device: Device, c: Constants = FITTED) -> None:
        self.constants = c
        self.cycles_per_byte = device.clock_hz / device.memory_bytes_per_second

        def along_m_and_n(of_rows, of_columns):
            return np.where(t.swapped, (of_columns, of_rows), (of_rows, of_columns))

        kilos, blocks = t.rows * t.width / 1024, t.cluster_rows * t.cluster_columns
        tile, cluster = (
            along_m_and_n(t.rows, t.width),
            along_m_and_n(t.cluster_rows, t.cluster_columns),
        )
        units = np.stack([*tile * cluster, *tile, t.depth * t.cluster_splits])
        share = np.where(t.even_shares, 2.0**-20, 1.0)  # of a worker: the least that counts
        sms_share = blocks * t.cluster_splits / device.sms

        has_c, streams = t.c_bytes > 0, t.stream_splits > 1
        rate = np.where(t.pingpong, c.in_turns + c.c_in_turns * has_c, c.wgmma + c.alone * t.alone)
        pause = t.promotes * np.where(t.alone, c.promoting_alone, c.promoting)
        # A narrow wgmma waits for shared memory, not for the tensor cores.
        columns = np.maximum(t.width, 32 + t.width / 2)
        step = 128 * t.rows * columns * t.depth / device.flops_per_cycle * (rate + pause)
        producer = c.step / t.blocks_per_sm

        epilogue = kilos * (t.out_bytes / 2 + c.activation * t.activated + c.strided * t.strided)
        by_team = epilogue * (1 + c.one_consumer * (t.pingpong + t.alone))
        exposed = t.pingpong + t.cluster_epilogue == 0
        between = c.epilogue * by_team * exposed
        a_kilo = c.store + (c.narrow_store + c.narrow_c * has_c) * (LINE / t.chunk_bytes - 1)
        stores = epilogue * a_kilo * (1 + c.split_store * rows.out_sectors)

        loaded = np.ceil(t.width / t.panel) * t.panel
        stages = np.minimum(t.ring_rows // (t.rows + loaded), t.most_stages)
        threads, boxes = (
            along_m_and_n(t.threads_a, t.threads_b),
            along_m_and_n(t.boxes_a, t.boxes_b * loaded / t.width),
        )
        by_tma = c.row * boxes + c.own_across_sectors * rows.sectors / cluster[::-1]
        row = t.depth * np.where(threads, c.thread_row, by_tma)
        latency = np.where(threads.any(0), c.thread_latency, c.latency / stages)

        output = (t.c_bytes + t.out_bytes * c.write) / LINE
        self.l2_row = (
            c.l2_row + c.across_lines * rows.lines + c.across_sectors * rows.sectors
        ) / device.sms
        padded_power = c.padded_power * t.rows * t.width
        self.sum_cycles = 128 / device.flops_per_cycle / device.sms  # a row deep

        launch = c.launch + c.cluster_start * (blocks > 1) + c.large_cluster * (blocks > 4)
        last_epilogue = c.last_epilogue * by_team * (1 + c.split_last * rows.out_sectors)
        ends = launch + last_epilogue + c.reduction * streams
        slot = c.workspace * streams * 4096 * kilos * blocks * self.cycles_per_byte
        a_round = (
            c.cluster_round + c.cluster_block * (t.cluster_splits - 1) + c.cluster_kilo * kilos
        )
        self.table = np.array(
            [
                *units,
                *row,
                share,
                sms_share,
                step,
                producer,
                between,
                stores,
                latency,
                output,
                padded_power,
                ends,
                slot,
                t.cluster_epilogue * a_round,
                t.resident,
                t.stream_splits,
                t.blocks_per_sm,
                t.even_shares,
            ]
        )

    def cycles(self, shape: Shape, which=None) -> tuple[np.ndarray, np.ndarray]:
        c, (m, n, k, batch, ragged) = self.constants, shape
        table = self.table if which is None else self.table.take(which, 1)
        (
            share,
            sms_share,
            step,
            producer,
            between,
            stores,
            latency,
            output,
            padded_power,
            ends,
            slot,
            a_round,
            resident,
            stream_splits,
            blocks_per_sm,
            even_shares,
        ) = table[7:]
        sizes = np.array((m, n, m, n, k), dtype=float).reshape(5, -1)
        exact = sizes / table[:5]
        counts = np.ceil(exact)
        if isinstance(ragged, np.ndarray) or ragged:
            counts[0:3:2] = np.where(ragged, np.maximum(exact[0:3:2] + ragged, 1), counts[0:3:2])
        down, across, blocks_m, blocks_n, steps = counts

        # The busiest SM's tiles and steps.
        tiles = down * across * batch
        waves = np.ceil(tiles / resident)
        before_last = waves - 1.0
        last = tiles - before_last * resident
        parts = np.minimum(np.floor(resident / last / share) * share, stream_splits)
        own_steps = before_last * steps + np.ceil(steps / parts)

        tensor = own_steps * step + before_last * between
        rows = np.minimum(sizes[:2], table[2:4]) * table[5:7]
        loads = own_steps * (rows[0] + rows[1] + latency / np.minimum(waves, blocks_per_sm))

        # Each column of clusters reads all of a, and each row all of b.
        readers, depth = np.minimum(counts[:2], c.readers), k * batch
        traffic = readers[1] * (c.reread * m * depth) + readers[0] * (c.reread * n * depth)
        traffic += output * (m * n * batch) + (c.read - c.reread) * (m + n) * depth
        idle = 1.0 - tiles * steps / own_steps * sms_share
        per_row = LINE * self.cycles_per_byte
        memory = traffic * (idle * idle * (c.idle * per_row) + per_row)
        # A short operand crowds into few of L2's slices.
        a_row = self.l2_row * depth
        l2 = across * ((m + c.few_rows) * a_row) + down * ((n + c.few_rows) * a_row)
        power = (blocks_m * blocks_n * padded_power + c.power * m * n) * (depth * self.sum_cycles)

        fixed = ends + last * (parts + even_shares) * slot
        fixed += np.ceil(waves / blocks_per_sm) * a_round
        times = np.array(
            (tensor, loads, before_last * stores, own_steps * producer, memory, l2, power, fixed)
        )
        cubes = times[:-1] * times[:-1] * times[:-1]
        return np.cbrt(np.sqrt(np.add.reduce(cubes * cubes))) + fixed, times


def copy_seconds(elements: int, device: Device) -> float:
    """A padded copy by torch: a launch, and about half the memory's bandwidth."""
    return 2.2e-6 + 4 * elements / (0.48 * device.memory_bytes_per_second)
