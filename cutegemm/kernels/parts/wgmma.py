"""wgmma as a CuTe MMA, and as PTX with its descriptors."""

from collections.abc import Iterator

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int8, Int32, Numeric
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from cutegemm.kernels.parts.hardware import WARPGROUP, WGMMA_DEPTH_BYTES, WGMMA_ROWS
from cutegemm.kernels.parts.tma import Panels

PTX_TYPES = {
    cutlass.Float16: "f16",
    cutlass.BFloat16: "bf16",
    cutlass.Float8E4M3FN: "e4m3",
    cutlass.Float8E5M2: "e5m2",
    Int8: "s8",
    cutlass.TFloat32: "tf32",
}
SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
UNIT = 16  # a descriptor counts in this many bytes


class MmaTF32Op(warpgroup.MmaF16BF16Op):
    """The DSL can emit this instruction, but has no class for it. Both operands are K-major."""

    def _verify(self) -> None:
        pass


def accumulator_type(operand_type: type[Numeric]) -> type[Numeric]:
    return Int32 if operand_type is Int8 else Float32


def tiled_mma(a: Panels, b: Panels, a_in_registers: bool = False) -> cute.TiledMma:
    """Make one warpgroup's instruction: 64 rows of a by all the rows of b, 32 bytes deep."""
    majors = (OperandMajorMode.K if each.major else OperandMajorMode.MN for each in (a, b))
    shape = (WGMMA_ROWS, b.shape[0], _depth(a))
    source = warpgroup.OperandSource["RMEM" if a_in_registers else "SMEM"]
    rest = (accumulator_type(a.dtype), shape, source, *majors)
    if a.dtype.width == 16:
        return cute.make_tiled_mma(warpgroup.MmaF16BF16Op(a.dtype, *rest))
    if a.dtype.width == 32:
        return cute.make_tiled_mma(MmaTF32Op(a.dtype, *rest))
    op = warpgroup.MmaI8Op if a.dtype is Int8 else warpgroup.MmaF8Op
    return cute.make_tiled_mma(op(a.dtype, b.dtype, *rest))


def wgmma_ptx(
    a: Panels, b: Panels, addresses: tuple[str, str], rows: int, width: int, most_width: int
) -> Iterator[str]:
    """Write the wgmmas that multiply `rows` rows of a stage of a by `width` rows of b.

    The accumulators are the statement's first operands, laid out for a tile of `most_width`.
    `addresses` name the stages' starts, in units. The caller declares the registers `low`, `a` and
    `b`, and the predicate `adds`, which is false where the first wgmma overwrites.
    """
    types = f"{'s32' if a.dtype is Int8 else 'f32'}.{PTX_TYPES[a.dtype]}.{PTX_TYPES[b.dtype]}"
    signs = "" if a.dtype is Int8 else ", 1, 1"
    transposes = f", {1 - a.major}, {1 - b.major}" if a.dtype.width == 16 else ""
    for k in range(0, a.shape[1], _depth(a)):
        yield _descriptor("b", addresses[1], b, 0, k)
        for row in range(0, rows, WGMMA_ROWS):
            first = row * most_width // WARPGROUP
            acc = ", ".join(f"${first + i}" for i in range(WGMMA_ROWS * width // WARPGROUP))
            yield _descriptor("a", addresses[0], a, row, k)
            yield (
                f"wgmma.mma_async.sync.aligned.m{WGMMA_ROWS}n{width}k{_depth(a)}.{types} "
                f"{{{acc}}}, a, b, {1 if k else 'adds'}{signs}{transposes};"
            )


def descriptor_offset(panels: Panels, row: int, k: int) -> int:
    """Return how many units an element lies from the start of its stage."""
    along, line = (k, row) if panels.major else (row, k)
    panel, element = divmod(along, panels.width)
    elements = (panel * panels.lines + line) * panels.width + element
    return elements * panels.dtype.width // (8 * UNIT)


def _depth(panels: Panels) -> int:
    return 8 * WGMMA_DEPTH_BYTES // panels.dtype.width


def _descriptor(name: str, address: str, panels: Panels, row: int, k: int) -> str:
    """A descriptor holds an address, the strides of panels and of eight lines, and the swizzle."""
    between_panels = 1 if panels.major else panels.lines * panels.swizzle_bytes // UNIT
    low = descriptor_offset(panels, row, k) + (between_panels << 16)
    high = 8 * panels.swizzle_bytes // UNIT + (SWIZZLE_CODES[panels.swizzle_bytes] << 30)
    return f"add.u32 low, {address}, {low}; mov.b64 {name}, {{low, {high}}};"
