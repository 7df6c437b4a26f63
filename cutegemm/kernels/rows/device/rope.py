"""The rotary embedding, and its gradient, which is the transposed rotation.

A thread takes two chunks, which hold whole pairs, in each of several heads of one token. It loads
cos and sin once for them all. Columns beyond the tables are copied.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int64, Uint32

from cutegemm.kernels.parts.hardware import ITEM_BYTES, ceil_div
from cutegemm.kernels.parts.memory import DTYPES
from cutegemm.kernels.rows.device.block import Block, when, zeros
from cutegemm.kernels.rows.device.row import chunk_at, split, widen


def rotate(block: Block) -> None:
    spec, tiling, rotated = block.spec, block.tiling, block.geometry.rotated
    (batches, heads, length, width), vector = block.geometry.sizes, spec.vector
    transposed = spec.kind == "rope_backward"
    index, parts = Uint32(block.index), Uint32(tiling.parts)
    row = Int64(index // parts) * tiling.levels + block.level
    batch, token, group = split(row, (batches, length, ceil_div(heads, spec.chunks)))
    # This many pairs of columns lie before the thread's, in the rotated columns and then the rest.
    pairs = (Int64(index % parts) * tiling.lanes + block.lane) * vector
    turns, rest = 2 * pairs < rotated, ceil_div(width - rotated, 2 * vector) * vector
    first = Int64(cutlass.select_(turns, pairs, pairs + rotated // 2))
    columns = first, first + Int64(cutlass.select_(turns, rotated // 2, rest))
    if spec.interleaved and vector == 1:  # a larger chunk holds its own pairs
        columns = 2 * pairs, 2 * pairs + 1
    has_columns = (row < block.geometry.rows) & (2 * pairs < width)

    def copy(name: str, i: int, registers: cute.Tensor, wanted: Boolean = True) -> cute.Tensor:
        """Load the two chunks of the thread's head i, or store them to "out"."""
        head, dtype, strides = group * spec.chunks + i, spec.types[name], block.strides[name]
        start = batch * strides[0] + group * spec.chunks * strides[1] + token * strides[2]
        for half, column in enumerate(columns):
            offset = start + column * (strides[3] if vector == 1 else 1) + i * strides[1]
            chunk = chunk_at(block.addresses[name] + offset * ITEM_BYTES[dtype], dtype, vector)
            ends = (registers[None, half], chunk)[:: 1 if name == "out" else -1]
            when(has_columns & (head < heads) & (column < width) & wanted, cute.autovec_copy, *ends)
        return registers

    def load(name: str, i: int, wanted: Boolean = True) -> cute.Tensor:
        return copy(name, i, zeros((vector, 2), DTYPES[spec.types[name]]), wanted)

    block.begin()
    held = [load("x", i) for i in range(spec.chunks)]
    tables = [widen(load(name, 0, turns)) for name in ("cos", "sin")]
    cos, sin = ([table[j] for j in range(2 * vector)] for table in tables)

    def turn(registers: cute.Tensor) -> None:
        x, turned = widen(registers), cute.make_rmem_tensor((vector, 2), Float32)
        for j in range(2 * vector):
            other = j ^ (1 if spec.interleaved else vector)
            first_of_pair = j < other  # it subtracts, unless the rotation is transposed
            factor, subtracts = sin[other if transposed else j], first_of_pair != transposed
            turned[j] = x[j] * cos[j] + x[other] * (-factor if subtracts else factor)
        registers.store(turned.load().to(registers.element_type))

    for i, registers in enumerate(held):
        when(turns, turn, registers)
        copy("out", i, registers)
