"""Predicts the cycles of many plans for one shape, all at once.

Three things run side by side: the SMs' main loops, memory and L2. The slowest decides, smoothly,
and the costs that nothing overlaps come on top. A large product may instead be held back by the
power limit. `python -m cutegemm.bench.calibrate` fits the constants.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cutegemm.kernels.gemm.planner.traits import Counts, Shape, Traits
from cutegemm.kernels.parts.hardware import LINE
from cutegemm.runtime.device import FULL_FLOPS_PER_CYCLE, Device


class Constants(NamedTuple):
    """In SM cycles, unless they are factors. A row is 128 bytes of an operand."""

    # A step of the main loop
    wgmma: float  # factor on the tensor cores' own cycles
    narrow: float  # the columns below which a wgmma waits for shared memory
    pause: float  # with block scales, for each 128 rows of a tile that is 128 wide; 0 at 256 wide
    crossed_latency: float  # of a load if both operands are multicast; stages share it
    thread_row: float  # for each row that threads load
    thread_latency: float  # for each step in which they do, since they load one at a time
    scaled_row: float  # for each row that has a block scale
    # Epilogues
    tile: float  # between two tiles, unless ping-pong hides it
    last_epilogue: float  # for each 1024 outputs of the last tile, which nothing hides
    in_turns: float  # factor by which that grows if one ping-pong consumer has the whole tile
    # Memory and L2: factors on bytes over bandwidth
    reread: float  # for each further cluster that reads an operand
    readers: float  # the most such clusters that count
    write: float  # for the output and the epilogue's tiles, as far as nothing hides them
    workspace: float  # for stream-K's partial sums
    idle: float  # the part of the bandwidth that is lost with the SMs that are idle
    l2_row: float  # cycles of an SM for each row that it asks of L2
    straddling: float  # more if rows straddle L2's lines, and again if they straddle sectors
    # Once in a call
    launch: float
    last_step: float  # factor on a step of the tensor cores, since no load overlaps the last
    many_widths: float  # more for a kernel whose tile has several widths
    can_stream: float  # more for a kernel that can split K by stream-K
    unprefetched: float  # more if it does, and the next call cannot prefetch meanwhile
    cluster_round: float  # for adding up a cluster's partial sums
    cluster_block: float  # more for each further block of that cluster
    # At the power limit
    unslowed: float  # factor on the time at the full clock
    energy: float  # factor on the tensor cores' cycles, averaged over the SMs


CONSTANTS_FILE = Path(__file__).with_name("constants.json")
FITTED = Constants(**json.loads(CONSTANTS_FILE.read_text()))


class Prediction(NamedTuple):
    """An array of each, for many plans."""

    cycles: np.ndarray
    at_full_clock: np.ndarray
    waits_for_loads: np.ndarray  # whether a step's loads take longer than its wgmmas
    figures: np.ndarray  # the cycles of the loop, memory, L2 and the rest; then some counts


def predict(shape: Shape, counts: Counts, device: Device, c: Constants = FITTED) -> Prediction:
    t, down, across, tiles, waves, steps = counts
    blocks, streams = t.multicast * t.cluster_splits, t.stream_splits > 1

    # Stream-K cuts each of the last wave's tiles into parts.
    last_tiles = tiles - (waves - 1) * t.resident
    shares = np.minimum(t.resident / last_tiles, t.stream_splits)
    parts = np.where(t.even_shares, shares, np.floor(shares))
    own_steps, all_steps = (waves - 1) * steps + np.ceil(steps / parts), tiles * steps

    wgmmas, loads = _step(t, device, c)
    loop = own_steps * _slowest(wgmmas, loads)
    # A kernel that splits K in clusters starts a block for each tile. A second block hides that.
    restart = (c.launch + c.cluster_round) * (t.blocks_per_sm == 1)
    loop += (waves - 1) * np.where(t.cluster_epilogue, restart, c.tile * (1 - t.pingpong))
    by_threads = np.maximum(t.threads_a, t.threads_b)
    loop += np.ceil(waves / t.blocks_per_sm) * steps * c.thread_latency * by_threads

    # a, b and the output are counted in rows.
    depth = shape.k * shape.batch
    a = np.where(t.swapped, shape.n, shape.m) * depth
    b = np.where(t.swapped, shape.m, shape.n) * depth
    out = shape.m * shape.n * shape.batch * (t.out_bytes + t.c_bytes) / LINE
    again = (np.minimum(across, c.readers) - 1) * a + (np.minimum(down, c.readers) - 1) * b
    slowdown = 1 - c.idle + c.idle * own_steps / all_steps * device.sms / blocks
    row_cycles = LINE * device.clock_hz / device.memory_bytes_per_second
    repeated = shape.m * depth * (1 - 1 / shape.a_copies)  # which L2 supplies
    memory = (a + b - repeated + c.reread * again) * row_cycles * slowdown
    asking = c.l2_row + c.straddling * shape.across_lines + c.straddling * shape.across_sectors
    l2 = (across * a + down * b) * asking / device.sms * slowdown

    partial_sums = streams * last_tiles * parts * blocks * t.rows * t.width * 4 / LINE
    rest = _ends(t, c) + c.last_step * wgmmas + c.unprefetched * streams * shape.unprefetched
    rest += (c.write * out + c.workspace * partial_sums) * row_cycles

    at_full_clock = _slowest(loop, memory, l2) + rest
    work = (
        all_steps * blocks * LINE * t.rows * t.width * t.depth / FULL_FLOPS_PER_CYCLE * t.products
    )
    cycles = np.maximum(at_full_clock, c.unslowed * at_full_clock + c.energy * work / device.sms)
    figures = np.array([loop, memory, l2, rest, a, b, steps, down, across, waves, parts])
    return Prediction(cycles, at_full_clock, loads > wgmmas, figures)


def _step(t: Traits, device: Device, c: Constants) -> tuple[np.ndarray, np.ndarray]:
    """Return the cycles of one step's wgmmas, and those of its loads."""
    columns = _slowest(t.width, c.narrow)
    wgmmas = c.wgmma * LINE * t.rows * columns * t.depth / device.flops_per_cycle * t.products
    pause = c.pause * t.block_scaled * (t.rows % 128 == 0)
    wgmmas += pause * t.rows / 128 * (2 - t.width / 128) * t.depth
    by_threads = t.rows * t.threads_a + t.width * t.threads_b
    loads = t.depth * (
        c.thread_row * by_threads + c.scaled_row * t.block_scaled * (t.rows + t.width)
    )
    crossed = np.minimum(t.cluster_rows, t.cluster_columns) > 1
    return wgmmas, loads + c.crossed_latency * crossed / t.stages


def _ends(t: Traits, c: Constants) -> np.ndarray:
    """Return the cycles before the first load and after the last wgmma."""
    start = c.launch + c.many_widths * t.many_widths + c.can_stream * t.can_stream
    outputs = t.rows * t.width / 1024 * (t.out_bytes / 2 + t.swapped + t.strided)
    adding = c.cluster_round + c.cluster_block * (t.cluster_splits - 1)
    epilogue = c.last_epilogue * outputs * (1 + c.in_turns * t.pingpong)
    return start + epilogue + adding * t.cluster_epilogue


def _slowest(*times: np.ndarray | float) -> np.ndarray:
    """A maximum with a round corner, since work that overlaps still gets in the other's way."""
    return np.sqrt(np.sqrt(sum(np.square(np.square(time)) for time in times)))


def copy_seconds(elements: int, device: Device) -> float:
    """Predict torch's padded copy: a launch, and about half the memory's bandwidth."""
    return 2.2e-6 + 4 * elements / (0.48 * device.memory_bytes_per_second)


def bound(prediction: Prediction, plan: int) -> str:
    """Name what takes one plan longest."""
    if prediction.cycles[plan] > prediction.at_full_clock[plan]:
        return "power"
    loop = "an SM's loads" if prediction.waits_for_loads[plan] else "tensor cores"
    names = loop, "memory", "L2", "fixed costs"
    return names[prediction.figures[: len(names), plan].argmax()]
