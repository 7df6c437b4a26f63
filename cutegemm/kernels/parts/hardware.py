"""Hopper's numbers, and the names of the element types. Host code may import this file."""

from typing import Any, Literal, cast

WARP = 32
WARPGROUP = 128
WGMMA_ROWS = 64
WARP_ROWS = 16  # a warp's part of those 64 rows
WGMMA_DEPTH_BYTES = 32
SM_REGISTERS = 65536
SM_SHARED_BYTES = 228 * 1024
RESERVED_SHARED_BYTES = 1024  # what CUDA keeps of it for each block
SWIZZLE_BYTES = 128  # the widest
LINE = 128  # bytes, in L2
SECTOR = 32
TMA_ALIGNMENT = 16  # bytes, of the address and of every stride but the major mode's
SCALE_BLOCK = 128  # elements that share a block scale, along K or along both modes

DType = Literal["float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2", "int8"]
ITEM_BYTES: dict[str, int] = {
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "int8": 1,
}
LIMITS = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "int8": 127.0}  # the largest values
SMALLEST_SCALE = 2.0**-126  # the least normal float32, whose reciprocal is still finite


def dtype_name(dtype: object) -> DType:
    """Name a type of torch's as the specs do."""
    return cast(DType, str(dtype).removeprefix("torch."))


def ceil_div(x: Any, y: int) -> Any:
    """Divide and round up. `x` may be an int, a symbolic size or a value of the DSL's."""
    return (x + y - 1) // y
