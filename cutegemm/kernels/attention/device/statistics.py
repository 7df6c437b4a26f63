"""The kernel that comes before the backward passes, and leaves them a record for each query.

A record is four floats: minus the log-sum-exp; minus its rest, as a power of 2; delta, which is the
sum of P * dP over the query's keys and equals that of out * dO over its width; and padding.
"""

import math
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from cutegemm.kernels.attention.arguments import Arguments
from cutegemm.kernels.attention.spec import AttentionSpec
from cutegemm.kernels.parts.memory import DTYPES, at
from cutegemm.kernels.parts.softmax import LOG2_E, finite_maximum

THREADS = 256
RUN = 8  # columns that a thread loads at once


def _lanes(spec: AttentionSpec) -> int:
    """Count the lanes that share a row. Each takes one run, so that a load reads whole rows.

    With several runs to a lane, a load reads a piece of each row, and takes up to 75% longer.
    """
    return 2 ** math.ceil(math.log2(spec.signature.value_width / RUN))


@cute.jit
def launch_statistics(spec: cutlass.Constexpr, arguments: Arguments, stream: Any) -> None:
    sizes, rows = arguments.geometry.sizes, THREADS // _lanes(spec)
    statistics_kernel.set_name_prefix("cutegemm_attention_statistics")
    statistics_kernel(spec, arguments).launch(
        grid=((sizes.batch * sizes.heads * sizes.queries + rows - 1) // rows, 1, 1),
        block=(THREADS, 1, 1),
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def statistics_kernel(spec: cutlass.Constexpr, arguments: Arguments) -> None:
    sizes, lanes, thread = arguments.geometry.sizes, _lanes(spec), cute.arch.thread_idx()[0]
    query = cute.arch.block_idx()[0] * (THREADS // lanes) + thread // lanes
    last = sizes.batch * sizes.heads * sizes.queries - 1
    cute.arch.griddepcontrol_wait()  # the kernel before may still be writing the gradient
    cute.arch.griddepcontrol_launch_dependents()
    delta = _dot(spec, arguments, cutlass.min(query, last), thread % lanes)
    if (query <= last) & (thread % lanes == 0):
        if arguments.at.grad_lse != 0:  # d lse / dS is P, so it joins what is subtracted from dP
            delta -= at(arguments.at.grad_lse, Float32, query)[0]
        record = cute.make_rmem_tensor(4, Float32)
        record[0] = -finite_maximum(at(arguments.at.lse, Float32, query)[0])
        record[1] = at(arguments.at.lse_rest, Float32, query)[0] * -LOG2_E
        record[2], record[3] = delta, Float32(0.0)
        cute.autovec_copy(record, at(arguments.at.scratch, Float32, 4 * Int64(query), 4))


def _dot(spec: AttentionSpec, arguments: Arguments, query: Int32, part: Int32) -> Float32:
    sizes, lanes, dtype = arguments.geometry.sizes, _lanes(spec), DTYPES[spec.signature.dtype]
    matrix, token = Uint32(query) // Uint32(sizes.queries), Uint32(query) % Uint32(sizes.queries)
    place = matrix // Uint32(sizes.heads), matrix % Uint32(sizes.heads), token

    def load(name: str, column: Int32) -> Any:
        strides = arguments.geometry.strides_of(name)
        row = sum(Int64(i) * stride for i, stride in zip(place, strides, strict=True))
        return at(getattr(arguments.at, name), dtype, row + Int64(column), RUN).load().to(Float32)

    inside = cutlass.min(part * RUN, sizes.value_width - RUN)
    run = (load("out", inside) * load("grad_out", inside)).reduce(cute.ReductionOp.ADD, 0.0, 0)
    total = Float32(cutlass.select_(part * RUN == inside, run, Float32(0.0)))
    for bit in range(lanes.bit_length() - 1):
        total += cute.arch.shuffle_sync_bfly(total, 1 << bit)
    return total
