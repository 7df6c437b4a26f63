"""What a launch passes: bare addresses, and one record of sizes that repeated calls reuse.

No tensor object crosses the boundary, so a transposed or folded operand costs the host no view.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import BFloat16, Float16, Float32, Int32, Int64, Numeric, Uint32, Uint64

from cutegemm.planning.problem import TMA_ALIGNMENT, Problem, Strides
from cutegemm.planning.schedule import CachePolicies, Divisor, Schedule
from cutegemm.planning.spec import ITEM_BYTES, KernelSpec

DTYPES: dict[str, type[Numeric]] = {"float16": Float16, "bfloat16": BFloat16, "float32": Float32}


class Geometry(NamedTuple):
    sizes: tuple  # M, N, K and the two batch modes
    strides: tuple  # of a, b, out, c and the bias
    schedule: Schedule
    policies: CachePolicies

    @staticmethod
    def of(problem: Problem, schedule: Schedule, policies: CachePolicies) -> "Geometry":
        operands = (problem.a, problem.b, problem.out, problem.c, problem.bias)
        return Geometry(
            (problem.m, problem.n, problem.k, *problem.batch),
            tuple(operand.strides if operand else (0, 0, 0, 0) for operand in operands),
            schedule,
            policies,
        )

    @staticmethod
    def placeholder() -> "Geometry":
        """The types to compile for. Strides have 64 bits: offsets may pass 2³¹ elements."""
        return Geometry(
            tuple(Int32(0) for _ in range(5)),
            tuple(tuple(Int64(0) for _ in range(4)) for _ in range(5)),
            Schedule._make(
                Divisor(Uint32(0), Uint64(0), Uint32(0)) if kind is Divisor else Uint32(0)
                for kind in Schedule.__annotations__.values()
            ),
            CachePolicies(*(Int64(0) for _ in CachePolicies._fields)),
        )


def global_tensors(
    spec: KernelSpec, addresses: tuple, geometry: Geometry
) -> list[cute.Tensor | None]:
    """a (M, K), b (N, K), and out, c and the bias (M, N), each followed by two batch modes."""
    signature = spec.signature
    m, n, k, *batch = geometry.sizes
    forms = (  # type, matrix, major mode, whether aligned
        (signature.dtype, (m, k), signature.a_major == "k", signature.a_aligned),
        (signature.dtype, (n, k), signature.b_major == "k", signature.b_aligned),
        (signature.out_dtype, (m, n), signature.out_major == "n", signature.out_aligned),
        (signature.c_dtype, (m, n), 1, spec.epilogue == "tma"),
        (signature.bias_dtype, (m, n), 1, False),
    )
    *strides, bias_strides = geometry.strides
    # A 0 that the compiler can see lets one load of the bias serve every row.
    strides.append((0, *bias_strides[1:]) if signature.bias_along_n else bias_strides)
    return [
        dtype and _tensor(address, dtype, (*matrix, *batch), steps, major if aligned else None)
        for address, steps, (dtype, matrix, major, aligned) in zip(
            addresses, strides, forms, strict=True
        )
    ]


def _tensor(
    address: Int64, dtype: str, shape: tuple, strides: Strides, major: int | None
) -> cute.Tensor:
    """Naming the `major` mode promises TMA's alignment."""
    alignment, steps = ITEM_BYTES[dtype], list(strides)
    if major is not None:
        steps = [cute.assume(stride, divby=TMA_ALIGNMENT // alignment) for stride in strides]
        alignment, steps[major] = TMA_ALIGNMENT, 1
    pointer = cute.make_ptr(DTYPES[dtype], address, cute.AddressSpace.gmem, assumed_align=alignment)
    return cute.make_tensor(pointer, cute.make_layout(shape, stride=tuple(steps)))
