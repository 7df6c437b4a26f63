"""Turns a packed weight's codes into 16-bit values, in the registers of a wgmma's operand A.

The mask and the magic exponent are Kim et al.'s (2022) and Marlin's, and packing in the threads'
own order is Marlin's and Machete's. The kernel at the end writes a whole weight out instead.
"""

import struct
from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int16, Int32, Int64
from cutlass._mlir.dialects import llvm
from cutlass.memory import SmemAllocator

from cutegemm.kernels.gemm.packing import (
    BLOCK_DEPTH,
    BLOCK_ROWS,
    PADDED_DEPTH,
    ROW_PAIRS,
    TABLES,
    Packing,
    UnpackSpec,
)
from cutegemm.kernels.parts.fragments import QUAD, own_row
from cutegemm.kernels.parts.hardware import WARP, WARP_ROWS, WARPGROUP, ceil_div
from cutegemm.kernels.parts.memory import aligned, at

SLICE = 16  # of K, in one wgmma
PIECE = 64  # of K, unpacked at once
PIECE_WORDS = 4 * PIECE // SLICE  # a thread's registers

# The number whose last bit is worth 1: a small integer put in its low bits is added to it.
MAGIC = {"float16": 0x6400, "bfloat16": 0x4300, "float32": 0x4B000000}
PAIRS = {"float16": "f16x2", "bfloat16": "bf16x2"}


def unpack_piece(packing: Packing, dtype: str, block: cute.Pointer, piece: int) -> list[Int32]:
    """Return this thread's registers for one half of a block, which `block` points to as words."""
    thread, vectors = cute.arch.thread_idx()[0] % WARPGROUP, packing.bits // 4
    codes = [
        word
        for vector in range(piece * vectors, (piece + 1) * vectors)
        for word in _load(block + 4 * (vector * WARPGROUP + thread), 4)
    ]
    first_scale = block + packing.code_bytes // 4 + thread // QUAD * packing.pair_words
    unpacked: list[Int32] = []
    for i, k in enumerate(range(piece * PIECE, (piece + 1) * PIECE, SLICE)):
        if i == 0 or k % packing.group == 0:
            offset = k // packing.group * ROW_PAIRS * packing.pair_words
            rows = _factors(packing, dtype, _load(first_scale + offset, packing.pair_words))
        own = codes[i * vectors : (i + 1) * vectors]
        unpacked += (_four_bits if packing.bits == 4 else _eight_bits)(packing, dtype, own, rows)
    return unpacked


def _load(pointer: cute.Pointer, words: int) -> list[Int32]:
    loaded = cute.make_tensor(aligned(pointer, 4 * words), words).load()
    return [loaded[i] for i in range(words)]


def _ptx(text: str, *operands: Any, stays: bool = False) -> Int32:
    """Issue PTX on 32-bit registers. $0 is the result, and Python's ints are immediates.

    What `stays` is not moved down to the wgmma that reads it, past the fence.
    """
    kinds = ",".join(["=r", *("n" if isinstance(x, int) else "r" for x in operands)])
    signed = (x - (x >> 31 << 32) if isinstance(x, int) else x for x in operands)
    values = [Int32(x).ir_value() for x in signed]
    return Int32(llvm.inline_asm(Int32.mlir_type, values, text, kinds, has_side_effects=stays))


def _permute(low: Any, high: Any, selector: Any) -> Int32:
    return _ptx("prmt.b32 $0, $1, $2, $3;", low, high, selector)


def _factors(packing: Packing, dtype: str, words: list[Int32]) -> list[tuple[Int32, Any]]:
    """Return each of two rows' scale, and its zero point plus the magic number."""
    if packing.bits == 8:
        magic = MAGIC["float32"]
        zeros = [_ptx(f"add.f32 $0, $1, 0f{magic:X};", x) for x in words[2:]]
        return list(zip(words, zeros or [Int32(magic + 128)] * 2, strict=False))
    magic = MAGIC[dtype] * 0x10001
    both = Int32(magic + 0x80008)
    if packing.zeros:
        both = _ptx(f"add.{PAIRS[dtype]} $0, $1, $2;", words[1], Int32(magic))
    return [(_permute(words[0], 0, x), _permute(both, 0, x)) for x in (0x1010, 0x3232)]


def _four_bits(packing: Packing, dtype: str, codes: list[Int32], rows: list) -> list[Int32]:
    """Unpack one slice. The four registers alternate between the thread's two rows."""
    (word,), pair = codes, PAIRS[dtype]
    if packing.code == "int4":
        text = "lop3.b32 $0, $1, 0x000F000F, $2, 0xEA;"  # (a & b) | c
        biased = (_ptx(text, word >> 4 * i, Int32(MAGIC[dtype] * 0x10001)) for i in range(4))
        values = [_ptx(f"sub.{pair} $0, $1, $2;", x, rows[i % 2][1]) for i, x in enumerate(biased)]
    else:
        values = _look_up([_bits(x, dtype) for x in TABLES[packing.code]], word)
    text = f"mul.rn.{pair} $0, $1, $2;"
    return [_ptx(text, x, rows[i % 2][0], stays=True) for i, x in enumerate(values)]


def _look_up(table: list[int], word: Int32) -> list[Int32]:
    """prmt picks four of eight bytes. Two do each half of the table, and a third picks of those."""
    planes = [bytes(entry >> shift & 255 for entry in table) for shift in (0, 8)]
    within, between = word & 0x77777777, word >> 1 & 0x44444444 | 0x32103210
    values: list[Int32] = []
    for shift in (0, 16):
        low, high = (
            _permute(
                _permute(Int32(a), Int32(b), within >> shift),
                _permute(Int32(c), Int32(d), within >> shift),
                between >> shift,
            )
            for a, b, c, d in (struct.unpack("<4i", plane) for plane in planes)
        )
        values += _permute(low, high, 0x5140), _permute(low, high, 0x7362)
    return values


def _bits(value: float, dtype: str) -> int:
    if dtype == "float16":
        return struct.unpack("<H", struct.pack("<e", value))[0]
    (wide,) = struct.unpack("<I", struct.pack("<f", value))
    return wide + 0x7FFF + (wide >> 16 & 1) >> 16  # to nearest, and ties to even


def _eight_bits(packing: Packing, dtype: str, codes: list[Int32], rows: list) -> list[Int32]:
    """As `_four_bits`, in float32."""
    registers = []
    for i in range(4):
        word, (scale, zero) = codes[i // 2], rows[i % 2]
        if packing.code == "int8":
            biased = (
                _permute(word, Int32(MAGIC["float32"]), 0x7650 + i % 2 * 2 + j) for j in (0, 1)
            )
            values = [_ptx("sub.f32 $0, $1, $2;", x, zero) for x in biased]
        else:
            halves = "{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; {} $0, h{}; }}"
            pair = _ptx(halves.format("cvt.rn.f16x2.e4m3x2", i % 2), word)
            values = [_ptx(halves.format("cvt.f32.f16", j), pair) for j in (0, 1)]
        scaled = (_ptx("mul.rn.f32 $0, $1, $2;", x, scale) for x in values)
        registers.append(_ptx(f"cvt.rn.{PAIRS[dtype]}.f32 $0, $2, $1;", *scaled, stays=True))
    return registers


def host_function(spec: UnpackSpec) -> tuple[Callable, tuple]:
    @cute.jit
    def launch(
        packed: Int64,
        out: Int64,
        matrices: Int32,
        rows: Int32,
        depth: Int32,
        pitch: Int64,
        stream: CUstream,
    ) -> None:
        blocks = ceil_div(depth, PADDED_DEPTH) * (PADDED_DEPTH // BLOCK_DEPTH)
        unpack_kernel.set_name_prefix("cutegemm_unpack")
        unpack_kernel(spec, packed, out, rows, depth, pitch, blocks).launch(
            grid=(matrices * ceil_div(rows, BLOCK_ROWS) * blocks, 1, 1),
            block=(WARPGROUP, 1, 1),
            preferred_smem_carveout=100,  # as the GEMM's, so that the two can share an SM
            stream=stream,
            use_pdl=True,
        )

    return launch, (Int64(0), Int64(0), Int32(0), Int32(0), Int32(0), Int64(0))


@cute.kernel
def unpack_kernel(
    spec: cutlass.Constexpr[UnpackSpec],
    packed: Int64,
    out: Int64,
    rows: Int32,
    depth: Int32,
    pitch: Int64,
    blocks: Int32,
) -> None:
    """A warpgroup takes one block. It goes through shared memory, to leave in whole rows."""
    index, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    words = BLOCK_DEPTH // 2
    layout = cute.make_layout((BLOCK_ROWS, words), stride=(words + QUAD, 1))  # against conflicts
    sBlock = SmemAllocator().allocate_tensor(Int32, layout, byte_alignment=16)
    cute.arch.griddepcontrol_wait()  # the kernel before may still use the memory of `out`
    cute.arch.griddepcontrol_launch_dependents()
    block = at(packed + Int64(index) * spec.packing.block_bytes, Int32, 0).iterator
    for piece in cutlass.range_constexpr(BLOCK_DEPTH // PIECE):
        registers = unpack_piece(spec.packing, spec.dtype, block, piece)
        for i in cutlass.range_constexpr(PIECE_WORDS):
            sBlock[own_row(i % 2), piece * PIECE // 2 + i // 2 * QUAD + thread % QUAD] = registers[
                i
            ]
    cute.arch.sync_warp()  # a warp stores the rows that its own lanes have written

    bands, lanes = ceil_div(rows, BLOCK_ROWS), words // 4  # along a row
    matrix, top = index // blocks // bands, index // blocks % bands * BLOCK_ROWS
    column = index % blocks * BLOCK_DEPTH + thread % lanes * 8
    for i in cutlass.range_constexpr(0, WARP_ROWS, WARP // lanes):
        row = thread // WARP * WARP_ROWS + thread % WARP // lanes + i
        source = aligned(sBlock[row, None].iterator + thread % lanes * 4, 16)
        start = (Int64(matrix) * rows + top + row) * pitch + column
        if top + row < rows:
            if column + 8 <= depth:
                at(out + 2 * start, Int32, 0, 4).store(cute.make_tensor(source, 4).load())
            else:
                for j in cutlass.range(depth - column, unroll=1):
                    elements = cute.make_tensor(cute.recast_ptr(source, dtype=Int16), 8)
                    at(out, Int16, start + j)[0] = elements[j]
