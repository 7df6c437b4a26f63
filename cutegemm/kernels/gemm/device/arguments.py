"""The kernel's view of a launch's arguments: bare addresses become CuTe tensors.

No tensor object crosses the boundary, so a transposed or folded operand costs the host no view.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from cutegemm.kernels.gemm.device import im2col
from cutegemm.kernels.gemm.device.joined import Joined
from cutegemm.kernels.gemm.plan import CachePolicies, Geometry
from cutegemm.kernels.gemm.signature import JOINED, Load
from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.kernels.parts.hardware import ITEM_BYTES, SCALE_BLOCK, TMA_ALIGNMENT, ceil_div
from cutegemm.kernels.parts.memory import DTYPES
from cutegemm.kernels.parts.schedule import Divisor, Schedule
from cutegemm.kernels.parts.scheduler import divisor_placeholder


def placeholders(spec: KernelSpec) -> tuple[tuple, Geometry]:
    """Make arguments of the types to compile for. Strides have 64 bits: offsets may pass 2³¹."""
    values = (*(Int64(0) for _ in spec.addresses), *(Float32(0) for _ in spec.signature.scalars))
    strided = 3 + len(spec.signature.tensor_loads) + len(spec.signature.block_scaling or ())
    strided += 2 * spec.signature.has_tail
    sizes = 5 + (JOINED - 1) * bool(spec.joined_names) + spec.signature.has_tail
    return values, Geometry(
        tuple(Int32(0) for _ in range(sizes)),
        tuple(tuple(Int64(0) for _ in range(4)) for _ in range(strided)),
        Schedule._make(
            divisor_placeholder() if kind is Divisor else Uint32(0)
            for kind in Schedule.__annotations__.values()
        ),
        CachePolicies(*(Int64(0) for _ in CachePolicies._fields)),
        () if spec.signature.im2col is None else im2col.placeholder(),
    )


class Tensors(NamedTuple):
    """Each matrix is followed by two batch modes."""

    a: tuple  # (M, K)
    b: tuple  # (N, K). Either may be two: a gate and an up. Any tails follow, in the same order.
    outs: tuple  # (M, N), as are the loads
    loads: tuple  # in the order of `Signature.tensor_loads`
    block_scales: tuple  # a's and b's (ROW or block of rows, K_BLOCK)
    partials: cute.Tensor | None  # (PART, ROW or COLUMN), of a reduction

    @staticmethod
    def of(spec: KernelSpec, at: dict[str, Int64], geometry: Geometry) -> "Tensors":
        """`at` maps each of `spec.addresses` to its value."""
        signature, (m, n, k, *batch) = spec.signature, geometry.sizes[:5]
        a, b, out, *others = geometry.strides
        a_major = signature.a_major == "k" if signature.a_aligned else None
        b_major = signature.b_major == "k" if signature.b_aligned else None
        out_major = signature.out_major == "n" if signature.out_aligned else None

        def named(name: str, *layout: Any) -> Any:
            if name not in spec.joined_names:
                return _tensor(at[name], *layout)
            addresses = at[name], *(at[f"{name}{i}"] for i in range(1, JOINED))
            return Joined(tuple(_tensor(x, *layout) for x in addresses), geometry.sizes[5:])

        def loaded(load: Load, strides: tuple) -> cute.Tensor:
            # A stride of 0 that the compiler can see lets one load serve every row or column.
            rows, columns = strides[:2]
            steps = (0 if load.extent == "row" else rows, 0 if load.extent == "column" else columns)
            major = out_major if load.extent == "tile" and spec.epilogue == "tma" else None
            return named(load.name, load.dtype, (m, n, *batch), steps + strides[2:], major)

        def scales(operand: int, scaling: str) -> cute.Tensor:
            rows = (m, n)[operand] if scaling == "1x128" else ceil_div((m, n)[operand], SCALE_BLOCK)
            shape, strides = (rows, ceil_div(k, SCALE_BLOCK), *batch), others[operand - 2]
            return _tensor(at[f"block_scales{operand}"], "float32", shape, strides, None)

        b_dtype = signature.b_dtype or signature.dtype
        ups = ("up",) * signature.gated
        of_a, of_b = (("a", *ups), ("b",)) if signature.packing else (("a",), ("b", *ups))
        outs = [at[f"out{i}"] for i in range(signature.outputs)]
        beyond_rows = k, *batch
        if signature.sums_taps:  # the weight's modes. Of the image, only its rows are looked at.
            walk: Any = geometry.image
            beyond_rows = walk.extents[0], *(Int32(taps.value) for taps in walk.taps)
        operands = [
            tuple(named(x, signature.dtype, (m, *beyond_rows), a, a_major) for x in of_a),
            tuple(named(x, b_dtype, (n, *beyond_rows), b, b_major) for x in of_b),
        ]
        for i, names in enumerate((of_a, of_b) if signature.has_tail else ()):
            layout = ((m, n)[i], geometry.sizes[5], *batch), others[i - 2], (a_major, b_major)[i]
            operands[i] += tuple(named(f"{x}2", signature.dtype, *layout) for x in names)
        return Tensors(
            operands[0],
            operands[1],
            tuple(_tensor(x, signature.out_dtype, (m, n, *batch), out, out_major) for x in outs),
            tuple(map(loaded, signature.tensor_loads, others)),
            tuple(map(scales, (0, 1), signature.block_scaling or ())),
            signature.reduces and _partials(at["partials"], n if signature.reduces == "row" else m),
        )


def _partials(address: Int64, length: Int32) -> cute.Tensor:
    """The parts are not counted, since nothing checks an index against them."""
    return _tensor(address, "float32", (2**31 - 1, length), (Int64(length), 1), None)


def _tensor(
    address: Int64, dtype: str, shape: tuple, strides: tuple, major: int | None
) -> cute.Tensor:
    """Naming the `major` mode promises TMA's alignment."""
    alignment, steps = ITEM_BYTES[dtype], list(strides)
    if major is not None:
        steps = [cute.assume(stride, divby=TMA_ALIGNMENT // alignment) for stride in strides]
        alignment, steps[major] = TMA_ALIGNMENT, 1
    pointer = cute.make_ptr(
        DTYPES[dtype], address, cutlass.AddressSpace.gmem, assumed_align=alignment
    )
    return cute.make_tensor(pointer, cute.make_layout(shape, stride=tuple(steps)))
