"""What a block of a row kernel is given, and the run-time control flow of its plain Python code.

The bodies are not `@cute.jit` functions: their own `if` and `for` run while tracing.
"""

from collections.abc import Callable, Iterator
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.cutlass_dsl import LoopUnroll

from cutegemm.kernels.parts.reductions import thread_index
from cutegemm.kernels.rows.spec import CHUNK_BYTES, Geometry, RowSpec, Tiling

EXCHANGE_BYTES = 1024  # at the start of shared memory, for the reductions


class Block:
    def __init__(
        self, spec: RowSpec, addresses: tuple, partials: Int64, eps: Float32, geometry: Geometry
    ) -> None:
        self.spec, self.geometry, self.tiling = spec, geometry, geometry.tiling
        self.partials, self.eps, self.width = partials, eps, geometry.sizes[-1]
        self.addresses = dict(zip(spec.types, addresses, strict=True))
        self.strides = dict(zip(spec.types, geometry.strides, strict=True))
        (x, y, _), (index, rank, _) = cute.arch.thread_idx(), cute.arch.block_idx()
        self.lane, self.level = (y, x) if spec.columns else (x, y)
        self.thread, self.index = thread_index(), index  # the index is the cluster's
        self.rank: Int32 | int = rank if spec.clustered else 0
        self.cluster = self.tiling.cluster if spec.clustered else 1

    def shared(self, dtype: Any, byte: Int32 | int, count: int = 1) -> cute.Tensor:
        """View `count` elements of shared memory, which start on a multiple of their joint size."""
        start = cute.arch.get_dyn_smem(cutlass.Int8, CHUNK_BYTES).toint() + byte
        width = min(count * dtype.width // 8, CHUNK_BYTES)
        pointer = cute.make_ptr(dtype, start, cutlass.AddressSpace.smem, assumed_align=width)
        return cute.make_tensor(pointer, count)

    def begin(self) -> None:
        """All before this call overlaps the end of the previous kernel, and at most prefetches."""
        cute.arch.griddepcontrol_wait()  # that kernel may still write inputs, or use our outputs
        # Only now: the next kernel may assume that all but this one have ended when it starts.
        cute.arch.griddepcontrol_launch_dependents()


def shared_bytes(spec: RowSpec, tiling: Tiling) -> Int32:
    """After the exchange come each thread's parts, its slots for reductions, or its column sums."""
    if spec.long:
        each = tiling.parts * spec.part_bytes if spec.staged else 2 * 4 * spec.columns
    else:
        each = len(spec.sums) * spec.chunks * spec.vector * 4
    return EXCHANGE_BYTES + tiling.lanes * tiling.levels * each


def loop(start: Any, stop: Any, step: Any = 1, unroll: int = 1) -> Iterator[Any]:
    """A `range` that runs on the GPU. What its body changes has to be in a tensor."""
    for index in cutlass.for_generate(start, stop, step, unroll=LoopUnroll(count=unroll)):
        yield index
        cutlass.yield_out()


def when(condition: Boolean, action: Callable, *arguments: Any, **keywords: Any) -> None:
    """Call `action` under an `if` that runs on the GPU."""
    cutlass.if_generate(condition, lambda: action(*arguments, **keywords))


def zeros(shape: Any, dtype: Any) -> cute.Tensor:
    """Make registers that may be used both inside and outside `loop` and `when`."""
    registers = cute.make_rmem_tensor(shape, dtype)
    registers.fill(0)
    # The DSL keeps these from their first use, which inside a branch would be lost after it.
    _ = registers.iterator, registers.layout
    return registers


def select(condition: Boolean, yes: Any, no: Any) -> Float32:
    return Float32(cutlass.select_(condition, Float32(yes), Float32(no)))
