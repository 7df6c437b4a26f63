"""Adds up each token's rows, times their weights, in float32 and in the order of its choices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from cutegemm.kernels.experts.spec import CombineSpec
from cutegemm.kernels.parts.hardware import ceil_div
from cutegemm.kernels.parts.memory import DTYPES, at

THREADS = 128
IN_FLIGHT = 8  # rows


class Combining(NamedTuple):
    """Four addresses of contiguous matrices, and their sizes."""

    rows: Any
    places: Any
    weights: Any
    out: Any
    tokens: Any
    choices: Any
    width: Any


def host_function(spec: CombineSpec) -> tuple[Callable, tuple]:
    @cute.jit
    def launch(given: Combining, stream: CUstream) -> None:
        combine_kernel.set_name_prefix("cutegemm_combine")
        combine_kernel(spec, given).launch(
            grid=(given.tokens, ceil_div(given.width, THREADS * spec.vector), 1),
            block=(THREADS, 1, 1),
            stream=stream,
            use_pdl=True,
        )

    return launch, (Combining(*(Int64(0) for _ in range(4)), *(Int32(0) for _ in range(3))),)


@cute.kernel
def combine_kernel(spec: cutlass.Constexpr[CombineSpec], given: Combining) -> None:
    (token, part, _), dtype = cute.arch.block_idx(), DTYPES[spec.dtype]
    column = (part * THREADS + cute.arch.thread_idx()[0]) * spec.vector
    cute.arch.griddepcontrol_wait()  # the kernel before may still write the rows
    cute.arch.griddepcontrol_launch_dependents()
    if column < given.width:
        total = cute.make_rmem_tensor(spec.vector, Float32)
        total.fill(0.0)
        for first in cutlass.range(0, given.choices, IN_FLIGHT, unroll=1):
            terms = [_term(spec, given, token, first + i, column) for i in range(IN_FLIGHT)]
            for i in cutlass.range_constexpr(IN_FLIGHT):
                if first + i < given.choices:
                    total.store(total.load() + terms[i][0].to(Float32) * terms[i][1])
        start = Int64(token) * given.width + column
        at(given.out, dtype, start, spec.vector).store(total.load().to(dtype))


def _term(spec: CombineSpec, given: Combining, token: Int32, choice: Int32, column: Int32) -> tuple:
    """Load a part of a row, and its weight. Past the last choice that is the last one's again."""
    slot = token * given.choices + cutlass.min(choice, given.choices - 1)
    start = Int64(at(given.places, Int32, slot)[0]) * given.width + column
    values = at(given.rows, DTYPES[spec.dtype], start, spec.vector).load()
    if spec.weight_dtype is None:
        return values, 1.0
    return values, Float32(at(given.weights, DTYPES[spec.weight_dtype], slot)[0])
