"""How long a kernel will take.

A block takes its steps along K at the pace of whichever resource is slowest, so padding and a
part-filled last wave count in full. The whole GPU adds three more limits. These six times combine
in a soft maximum, and what nothing overlaps is added. `python -m cutegemm.bench.calibrate` fits
the constants.
"""

import json
import math
from pathlib import Path
from typing import NamedTuple

from cutegemm.planning.device import Device
from cutegemm.planning.plan import count_sharers
from cutegemm.planning.problem import Operand, Problem
from cutegemm.planning.spec import ITEM_BYTES, KernelSpec

LINE = 128  # bytes, in L2
BOUNDS = ("tensor cores", "an SM's loads", "the producer", "memory", "L2", "power", "fixed costs")


class Constants(NamedTuple):
    """In SM cycles, unless they are factors. A row is 64 elements; a kilo is 1024 outputs."""

    softness: float  # the norm that stands for the maximum
    wgmma: float  # factor on the tensor cores' own cycles
    in_turns: float  # the same with ping-pong
    c_in_turns: float  # more when it gives up a stage for c
    between_tiles: float  # ping-pong, a tile
    epilogue: float  # cooperative, a kilo
    activation: float  # factors by which these lengthen an epilogue
    residual: float
    strided: float
    row: float  # landing in shared memory
    thread_row: float  # loaded by threads instead
    latency: float  # of a load, shared by the steps in flight
    thread_latency: float  # the same for threads, which load one step at a time
    step: float  # of the producer's loop
    read: float  # factors on the operands' bytes over the memory's bandwidth:
    second_reader: float  # when two clusters read each,
    more_readers: float  # and when more do
    write: float  # the same on the output's bytes,
    split_sectors: float  # and more when its rows split 32-byte sectors
    across_lines: float  # an SM's share of the rows that straddle L2's lines
    across_sectors: float  # more if they split sectors too
    few_lines: float  # rows added to an operand: a short one crowds into few of L2's slices
    power: float  # factor on the cycles of the real FLOPs, spread over all SMs
    padded_power: float  # and on those of the padded FLOPs
    launch: float
    last_epilogue: float  # a kilo
    alone: float  # factor by which that is longer with ping-pong, where one consumer has it all
    k_tail: float  # a row that TMA fills with zeros
    cluster_round: float  # of non-persistent blocks
    cluster_block: float  # each further block that sums are read from
    cluster_kilo: float
    workspace: float  # factor on its bytes over the memory's bandwidth


CONSTANTS_FILE = Path(__file__).with_name("constants.json")
FITTED = Constants(**json.loads(CONSTANTS_FILE.read_text()))


class Shape(NamedTuple):
    """What the model needs of a problem, whichever the kernel."""

    m: int
    n: int
    k: int
    batch: int
    alignment: int  # of the operands' rows, in bytes, up to LINE
    splits_sectors: bool  # the output's rows

    @staticmethod
    def of(problem: Problem) -> "Shape":
        alignment = min(_row_alignment(problem.a), _row_alignment(problem.b))
        batch = problem.batch[0] * problem.batch[1]
        m, n, k = problem[:3]
        m, k = (
            -(-m // batch) if problem.groups == "m" else m,
            -(-k // batch) if problem.groups == "k" else k,
        )
        return Shape(
            m, n * (1 + problem.gated), k, batch, alignment, _row_alignment(problem.out) < 32
        )


def _row_alignment(operand: Operand) -> int:
    pitch = max(operand.strides[:2])
    return LINE if pitch <= 1 else math.gcd(pitch * ITEM_BYTES[operand.dtype], LINE)


class KernelCost:
    """One kernel on one device, with all that no shape changes worked out."""

    def __init__(self, spec: KernelSpec, device: Device, constants: Constants = FITTED) -> None:
        config, signature, c = spec.config, spec.signature, constants
        self.config, self.device, self.constants = config, device, constants
        self.resident = device.clusters[config.multicast - 1]
        self.rows, self.columns = config.cluster_tile
        self.depth = config.tile_k // 64
        self.kilos = config.tile_m * config.tile_n / 1024
        # A narrow wgmma waits for shared memory, not for the tensor cores.
        narrow = max(1, (32 + config.tile_n / 2) / config.tile_n)
        flops = 2 * config.tile_m * config.tile_n * config.tile_k
        has_c = signature.c_dtype is not None
        rate = c.in_turns + c.c_in_turns * has_c if config.pingpong else c.wgmma
        self.step_cycles = rate * narrow * flops / device.flops_per_cycle
        extra = c.activation * signature.activated + c.residual * has_c
        extra += c.strided * (spec.epilogue == "strided")
        self.between = c.epilogue * self.kilos * (1 + extra)
        if config.pingpong or config.blocks_per_sm > 1:
            self.between = c.between_tiles
        last_epilogue = c.last_epilogue * self.kilos * (1 + extra)
        self.fixed = c.launch + last_epilogue * (1 + c.alone * config.pingpong)
        # An operand that is not K-major comes in boxes as narrow as its swizzle.
        self.row_a, self.row_b = (
            c.thread_row
            if not aligned
            else c.row * (1 if major == "k" else 64 / math.gcd(rows, 64))
            for aligned, major, rows in (
                (signature.a_aligned, signature.a_major, config.tile_m),
                (signature.b_aligned, signature.b_major, config.tile_n),
            )
        )
        self.latency = c.thread_latency if config.thread_loads else c.latency / config.stages
        self.out_bytes = ITEM_BYTES[signature.out_dtype]
        self.c_bytes = ITEM_BYTES.get(signature.c_dtype or "", 0)
        self.cycles_per_byte = device.clock_hz / device.memory_bytes_per_second

    def tiles(self, shape: Shape) -> int:
        return -(-shape.m // self.rows) * -(-shape.n // self.columns) * shape.batch

    def cycles(self, shape: Shape, splits: int, to_beat: float = math.inf) -> tuple[float, ...]:
        """The total, then a time for each of BOUNDS. Infinity alone if it cannot win."""
        config, device, c = self.config, self.device, self.constants
        m, n, k, batch, alignment, splits_sectors = shape
        down, across, steps = -(-m // self.rows), -(-n // self.columns), -(-k // config.tile_k)
        tiles, fixed = down * across * batch, self.fixed

        # The busiest SM's tiles and steps.
        waves = -(-tiles // self.resident)
        own_steps = waves * steps
        if splits == 1 and own_steps * self.step_cycles + fixed >= to_beat:
            return (math.inf,)
        if config.split == "cluster":
            waves = -(-tiles // max(device.clusters[splits - 1], 1))
            own_steps = waves * -(-steps // splits)
            a_round = c.cluster_round + c.cluster_block * (splits - 1) + c.cluster_kilo * self.kilos
            fixed += a_round * -(-waves // config.blocks_per_sm)
        elif config.split == "stream" and splits != 1 and (shared := tiles % self.resident):
            sharers = count_sharers(shared, steps, splits, self.resident) or shared
            own_steps += -(-shared * steps // sharers) - steps
            slots = sharers + shared * (sharers % shared > 0)
            fixed += c.workspace * slots * 4 * self.rows * self.columns * self.cycles_per_byte
        tensor = own_steps * self.step_cycles + (waves - 1) * self.between

        tile_m, tile_n = config.tile_m, config.tile_n
        rows_a, rows_b = m if m < tile_m else tile_m, n if n < tile_n else tile_n
        together = 1 if config.blocks_per_sm == 1 else min(waves, config.blocks_per_sm)
        rows = self.depth * (rows_a * self.row_a + rows_b * self.row_b)
        loads = own_steps * (rows + self.latency / together)
        producer = own_steps * c.step / together
        fixed += c.k_tail * (-k % config.tile_k) / 64 * (rows_a + rows_b)

        p, outputs, cycles_per_byte = c.softness, m * n, batch * self.cycles_per_byte
        total = tensor**p + loads**p + producer**p
        one_read = 2 * k * (m + n) * c.read * cycles_per_byte
        if fixed >= to_beat or total + one_read**p >= (to_beat - fixed) ** p:
            return (math.inf,)

        a_reads = c.read + c.second_reader * (across > 1) + c.more_readers * (across > 2)
        b_reads = c.read + c.second_reader * (down > 1) + c.more_readers * (down > 2)
        output_bytes = self.c_bytes + self.out_bytes * (c.write + c.split_sectors * splits_sectors)
        memory = (2 * k * (m * a_reads + n * b_reads) + outputs * output_bytes) * cycles_per_byte

        share, l2 = batch * k / device.sms, 0.0
        if alignment < LINE:
            a_row = c.across_lines + c.across_sectors * (alignment < 32)
            l2 = a_row * ((m + c.few_lines) * across + (n + c.few_lines) * down) * share / 64
        padded = (m + -m % tile_m) * (n + -n % tile_n)
        power = (c.power * outputs + c.padded_power * padded) * 2 * share / device.flops_per_cycle

        limit = (total + memory**p + l2**p + power**p) ** (1 / p)
        return limit + fixed, tensor, loads, producer, memory, l2, power, fixed


def copy_seconds(elements: int, device: Device) -> float:
    """A padded copy by torch: a launch, and about half the memory's bandwidth."""
    return 2.2e-6 + 4 * elements / (0.48 * device.memory_bytes_per_second)
