"""The kernel of `FloatCopy`.

A warp takes eight rows, four lanes to each. So it reads whole sectors whichever of the source's
modes is contiguous, and needs no shared memory to transpose.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32

from cutegemm.kernels.gemm.copies import FLOAT_ROWS, LOW_SCALE, PART, THREADS, FloatCopy
from cutegemm.kernels.parts.hardware import ceil_div
from cutegemm.kernels.parts.memory import at

RUN = 4  # floats in 16 bytes
SIGN, INFINITY, NAN = 0x80000000, 0x7F800000, 0x7FC00000
LAST_BIT = 1 << 13  # of a TF32 number
MOST_LOW = (2.0**117 - 2.0**106) * LOW_SCALE


class Matrices(NamedTuple):
    source: Any
    target: Any
    shape: Any  # (matrices, rows, K)
    strides: Any  # the source's
    pitch: Any  # of the target's rows


def host_function(spec: FloatCopy) -> tuple[Callable, tuple]:
    @cute.jit
    def launch(given: Matrices, stream: CUstream) -> None:
        matrices, rows, depth = given.shape
        copy_kernel.set_name_prefix("cutegemm_split" if spec.splits else "cutegemm_copy")
        copy_kernel(spec, given).launch(
            grid=(Int32(matrices * ceil_div(rows, FLOAT_ROWS) * ceil_div(depth, PART)), 1, 1),
            block=(THREADS, 1, 1),
            stream=stream,
            use_pdl=True,
        )

    shape, strides = (tuple(Int64(0) for _ in range(3)) for _ in range(2))
    return launch, (Matrices(Int64(0), Int64(0), shape, strides, Int64(0)),)


@cute.kernel
def copy_kernel(spec: cutlass.Constexpr[FloatCopy], given: Matrices) -> None:
    (_, rows, depth), strides = given.shape, given.strides
    block, thread = Uint32(cute.arch.block_idx()[0]), Uint32(cute.arch.thread_idx()[0])
    across, down = Uint32(ceil_div(depth, PART)), Uint32(ceil_div(rows, FLOAT_ROWS))
    band, part = block // across, Int64(block % across)
    matrix, row = Int64(band // down), Int64(band % down * FLOAT_ROWS + thread // 4)
    start = matrix * strides[0] + row * strides[1]
    runs = [Int64(thread % 4) * RUN + half for half in (0, PART // 2)]
    cute.arch.griddepcontrol_wait()  # the kernel before may still write the source
    cute.arch.griddepcontrol_launch_dependents()

    if row < rows:
        values = cute.make_rmem_tensor((RUN, 2), Float32)
        values.fill(0.0)
        for i in cutlass.range_constexpr(2 * RUN):
            k = part * PART + runs[i // RUN] + i % RUN
            if k < depth:
                values[i] = at(given.source, Float32, start + k * strides[2])[0]
        first = (matrix * rows + row) * given.pitch + part * PART * (1 + spec.splits)
        for half in cutlass.range_constexpr(2):
            if cutlass.const_expr(spec.splits):
                _store_parts(values[None, half], given.target, first + runs[half])
            elif part * PART + runs[half] < depth:
                target = at(given.target, Float32, first + runs[half], RUN)
                cute.autovec_copy(values[None, half], target)


def _store_parts(values: cute.Tensor, target: Int64, index: Int64) -> None:
    high, low = (cute.make_rmem_tensor(RUN, Float32) for _ in range(2))
    for i in range(RUN):
        high[i] = _high_part(values[i])
        # TMA rounds it. But for the largest floats, the parts would then add up to infinity.
        low[i] = cutlass.max(cutlass.min((values[i] - high[i]) * LOW_SCALE, MOST_LOW), -MOST_LOW)
    cute.autovec_copy(high, at(target, Float32, index, RUN))
    cute.autovec_copy(low, at(target, Float32, index + PART, RUN))


def _high_part(x: Float32) -> Float32:
    """Round to TF32, but never to zero or to infinity: 0 × ∞ is NaN, which x's product is not."""
    bits = x.bitcast(Uint32)
    size = bits & (SIGN - 1)
    rounded = (size + LAST_BIT // 2) & (SIGN - LAST_BIT)
    rounded = cutlass.min(cutlass.max(rounded, Uint32(LAST_BIT)), Uint32(INFINITY - LAST_BIT))
    special = cutlass.select_(size > INFINITY, Uint32(NAN), size)
    is_usual = (size > 0) & (size < INFINITY)
    return (Uint32(cutlass.select_(is_usual, rounded, special)) | bits - size).bitcast(Float32)
