"""Typed views of global and shared memory."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Numeric
from cutlass._mlir.dialects import llvm
from cutlass.memory import SmemAllocator

DTYPES: dict[str, type[Numeric]] = {
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
    "float32": cutlass.Float32,
    "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float8_e5m2": cutlass.Float8E5M2,
    "int8": cutlass.Int8,
}


def at(address: Int64, dtype: type[Numeric], index: Int64 | int, count: int = 1) -> cute.Tensor:
    """View `count` elements of global memory, which start on a multiple of their joint size."""
    size = dtype.width // 8
    start = address + Int64(index) * size
    pointer = cute.make_ptr(dtype, start, cutlass.AddressSpace.gmem, assumed_align=count * size)
    return cute.make_tensor(pointer, count)


def aligned(pointer: cute.Pointer, width: int) -> cute.Pointer:
    """Return the same address, with the promise that allows a vector access of `width` bytes."""
    return cute.make_ptr(pointer.dtype, pointer.toint(), pointer.memspace, assumed_align=width)


def allocate_each(
    shared: SmemAllocator, dtype: type[Numeric], size: int, index: Int32, owners: int, align: int
) -> cute.Pointer:
    """Allocate `size` elements of shared memory for each of `owners`, and return `index`'s."""
    everyones = shared.allocate_array(dtype, owners * size, byte_alignment=align)
    return everyones + cute.assume(index * size, divby=size)  # or the DSL forgets the alignment


def prefetch_bulk(address: Int64, size: Int32) -> None:
    """Fetch bytes into L2. Both arguments are multiples of 16."""
    text = "cp.async.bulk.prefetch.L2.global [$0], $1;"
    llvm.inline_asm(None, [address.ir_value(), Int32(size).ir_value()], text, "l,r", has_side_effects=True)
