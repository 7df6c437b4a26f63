"""Problems and plans as the numbers that the cost model works on, and the tiles that they make."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from cutegemm.kernels.gemm.plan import PREFETCHED_BYTES, Choice
from cutegemm.kernels.gemm.problem import Operand, Problem
from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.kernels.parts.hardware import ITEM_BYTES, LINE, SECTOR
from cutegemm.runtime.device import Device


class Shape(NamedTuple):
    """What the model needs of a problem, whichever the kernel. In a fit each field is an array."""

    m: Any
    n: Any  # of accumulators: a gated product has two for each output
    k: Any  # in lines of 128 bytes
    batch: Any
    ragged: Any  # the part of a tile by which unknown groups overhang, on average
    a_copies: Any  # how often a's matrix has each element of the memory: im2col repeats them
    unprefetched: Any  # whether neither operand is large enough to be prefetched
    across_lines: Any  # whether an operand's rows straddle L2's lines,
    across_sectors: Any  # or its sectors,
    out_across_sectors: Any  # and whether the output's rows do

    @staticmethod
    def of(problem: Problem, parts: int) -> "Shape":
        """Groups count as a batch of their mean size. `parts` is 2 for a gated product."""
        m, n, k = float(problem.m), float(problem.n), float(problem.k)
        batch, ragged = float(problem.batch[0] * problem.batch[1]), 0.0
        if problem.groups == "m":
            batch = min(batch, m)
            m, ragged = m / batch, 0.5 * (batch > 1)
        elif problem.groups == "k":
            k /= batch
        n, k = n * parts, k * ITEM_BYTES[problem.a.dtype] / LINE
        pitches = _pitch(problem.a) | _pitch(problem.b)
        straddles = pitches % LINE > 0, pitches % SECTOR > 0, _pitch(problem.out) % SECTOR > 0
        copies, image = 1.0, problem.image
        if image and problem.a.name == "a":
            copies = max(copies, image.taps / (image.height.step * image.width.step))
        unprefetched = max(m, n) * k * LINE < PREFETCHED_BYTES
        return Shape(m, n, k, batch, ragged, copies, unprefetched, *straddles)


def _pitch(operand: Operand) -> int:
    """Return the bytes from one row to the next, or 0 for a single row."""
    pitch = max(operand.strides[:2])
    return pitch * ITEM_BYTES[operand.dtype] if pitch > 1 else 0


class Traits(SimpleNamespace):
    """What the model needs of many plans, whichever the shape: an array for each of `_traits`.

    Rows and columns are the kernel's, and a and b its operands.
    """

    @property
    def stages(self) -> Any:
        """A narrower tile leaves room for more of them."""
        stage_rows = self.rows + np.ceil(self.width / self.panel) * self.panel
        return np.minimum(self.pipeline_rows // stage_rows, self.most_stages)

    @staticmethod
    def of(plans: Sequence[tuple[KernelSpec, Choice]], device: Device) -> "Traits":
        """A choice's `swapped` here says whether it is so beside the shape's M and N."""
        rows = [_traits(spec, choice, device) for spec, choice in plans]
        return Traits(**{name: np.array([row[name] for row in rows], float) for name in rows[0]})


def _traits(spec: KernelSpec, choice: Choice, device: Device) -> dict[str, float]:
    config, signature = choice.config, spec.signature
    step_bytes, out_bytes = config.tile_k * signature.item_bytes, ITEM_BYTES[signature.out_dtype]
    cluster_splits = choice.splits if config.split == "cluster" else 1
    streams = config.split == "stream" and choice.splits != 1
    widths = [choice.width] if choice.width else spec.widths
    return {
        "swapped": choice.swapped,  # so the rows lie along the shape's N
        "rows": config.tile_m,
        "width": widths[-1],
        "least_width": widths[0],
        "slice": widths[1] - widths[0] if len(widths) > 1 else widths[0],  # between two widths
        "cluster_rows": config.cluster_m,
        "cluster_columns": config.cluster_n,
        "multicast": config.multicast,  # the blocks of a cluster that share their loads
        "depth": step_bytes / LINE,  # of a step, in rows
        "products": 1.5 if signature.splits_floats else 1,  # for each row that is loaded
        "pipeline_rows": spec.pipeline_bytes // step_bytes,  # a step deep
        "most_stages": spec.most_stages,
        "resident": device.clusters[config.multicast * cluster_splits - 1],  # at one block an SM
        "blocks_per_sm": config.blocks_per_sm,
        "alone": config.consumers == 1,
        "pingpong": config.pingpong,
        "promotes": signature.promotes,
        "block_scaled": signature.block_scaling is not None,
        "narrow": signature.item_bytes == 1,
        "panel": spec.stage_rows(1),  # b's rows are loaded in multiples of this
        "threads_a": not signature.a_aligned,  # whether threads load the operand
        "threads_b": not signature.b_aligned,
        "cluster_epilogue": config.split == "cluster",
        "cluster_splits": cluster_splits,
        "can_stream": config.split == "stream",
        "stream_splits": (choice.splits or device.sms) if streams else 1,  # a tile's most parts
        "even_shares": streams and choice.splits == 0,
        "many_widths": config.narrowest > 0,
        "activated": signature.activated / signature.parts,
        "strided": spec.epilogue == "strided",
        "out_bytes": out_bytes * signature.outputs / signature.parts,  # for each accumulator
        "c_bytes": sum(ITEM_BYTES[x.dtype] for x in signature.loads if x.extent == "tile"),
    }


class Counts(NamedTuple):
    """An array of each, for many plans. A tile here is a whole cluster's."""

    plans: Traits  # each at its chosen width
    down: np.ndarray  # tiles, in one matrix
    across: np.ndarray
    tiles: np.ndarray  # in all of them
    waves: np.ndarray
    steps: np.ndarray  # a block's, for a whole tile


def count_tiles(shape: Shape, t: Traits) -> Counts:
    """Give each plan its narrowest tiles that need no more waves than its widest would.

    That spends the last wave's idle SMs on making every tile shorter. Stream-K has its own use
    for them, so its tiles only shed their padding.
    """
    rows, columns = np.where(t.swapped, shape.n, shape.m), np.where(t.swapped, shape.m, shape.n)
    exact = rows / (t.rows * t.cluster_rows)
    down = np.where(shape.ragged, np.maximum(exact + shape.ragged, 1), np.ceil(exact))
    across, all_down = np.ceil(columns / (t.width * t.cluster_columns)), down * shape.batch
    waves = np.ceil(all_down * across / t.resident)

    room = np.maximum(np.floor(waves * t.resident * (t.stream_splits == 1) / all_down), across)
    slices = np.ceil(columns / (t.slice * t.cluster_columns))
    width = np.maximum(np.ceil(slices / room), t.least_width / t.slice)
    across, steps = np.ceil(slices / width), np.ceil(shape.k / (t.depth * t.cluster_splits))
    narrowed = Traits(**vars(t) | {"width": width * t.slice})
    return Counts(narrowed, down, across, all_down * across, waves, steps)
