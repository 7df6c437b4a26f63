"""A thread's share of a row: where it lies, and how it is loaded, kept, reduced and stored.

Neighbouring lanes have neighbouring chunks. A *part* is the chunks that a thread works on at once.
Most rows are one part, which stays in registers. The parts of a long row wait in shared memory,
where each thread reads only what it has put there, or are read again if they do not fit.
"""

import functools
import itertools
from collections.abc import Callable, Iterator

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint64

from cutegemm.kernels.parts.hardware import ITEM_BYTES
from cutegemm.kernels.parts.memory import DTYPES
from cutegemm.kernels.parts.narrowing import round_to
from cutegemm.kernels.rows.device.block import EXCHANGE_BYTES, Block, loop, select, when, zeros
from cutegemm.kernels.rows.device.reducer import Operation, Reducer
from cutegemm.kernels.rows.spec import CHUNK_BYTES, PARAMETERS, STREAMED

Term = Callable[["Part"], cute.TensorSSA]

FAR = 2**30  # more columns than any part spans


def chunk_at(address: Int64, dtype: str, count: int, aligned: bool = True) -> cute.Tensor:
    """View a chunk of global memory."""
    width = min(ITEM_BYTES[dtype] * (count if aligned else 1), CHUNK_BYTES)
    pointer = cute.make_ptr(DTYPES[dtype], address, cutlass.AddressSpace.gmem, assumed_align=width)
    return cute.make_tensor(pointer, count)


def widen(registers: cute.Tensor) -> cute.TensorSSA:
    """Convert chunks to float32. Left alone, the compiler spends three instructions on two bf16."""
    if registers.element_type is not cutlass.BFloat16 or registers.shape[0] == 1:
        return registers.load().to(Float32)
    words, wide = cute.recast_tensor(registers, Int32), zeros(registers.shape, Float32)
    for i in range(cute.size(words)):
        wide[2 * i] = (words[i] << 16).bitcast(Float32)
        wide[2 * i + 1] = (words[i] & -(1 << 16)).bitcast(Float32)
    return wide.load()


def split(index: Int64, sizes: tuple) -> list[Int64]:
    """Return an index's coordinates, of which the last varies fastest."""
    coordinates = [Uint64(index)]
    for size in reversed(sizes[1:]):
        coordinates[:1] = coordinates[0] // Uint64(size), coordinates[0] % Uint64(size)
    return [*map(Int64, coordinates)]


class Row:
    def __init__(self, block: Block, index: Int64) -> None:
        self.block, self.spec, self.inside = block, block.spec, index < block.geometry.rows
        leading, vector = slice(-1 - self.spec.leading, -1), self.spec.vector
        coordinates, offsets = split(index, block.geometry.sizes[leading]), {}
        for name, strides in block.strides.items():
            steps = zip(coordinates, strides[leading], strict=True)
            offsets[name] = 0 if name in PARAMETERS else sum(i * stride for i, stride in steps)
        # The columns are numbered from the first whole chunk, and `width` counts whole chunks only.
        self.head, self.width = 0, block.width
        if self.spec.ragged:
            self.head = cutlass.min(-offsets["x"] & (vector - 1), block.width)
            self.width = (block.width - self.head) & -vector
        self.starts = {
            name: block.addresses[name] + (offsets[name] + self.head) * ITEM_BYTES[dtype]
            for name, dtype in self.spec.operands
        }
        self.held: dict[str, cute.Tensor] = {}
        self.edges = [Edges(self)] if self.spec.ragged else []

    @staticmethod
    def first_index(block: Block) -> Int64:
        return Int64(block.index) * block.tiling.levels + block.level

    def parts(self) -> Iterator["Part"]:
        for index in loop(0, self.block.tiling.parts) if self.spec.long else [0]:
            yield StagedPart(self, index) if self.spec.staged else Part(self, index)
        yield from self.edges

    def fetch(self, *names: str) -> None:
        """Start to load those of these operands that the kernel has."""
        names = tuple(name for name in names if name in self.spec.types)
        for part in self.edges if self.spec.long else self.parts():
            part.held |= {name: part.load(name) for name in names}
        if self.spec.staged and (streamed := [name for name in names if name in STREAMED]):
            for index in loop(0, self.block.tiling.parts):
                StagedPart(self, index).stage(streamed)
            cute.arch.cp_async_commit_group()
            cute.arch.cp_async_wait_group(0)  # the thread reads no chunk of its own before it lands

    def prefetch(self, *names: str) -> None:
        """Ask L2 for the first part of those of these operands that the kernel has."""
        part = Part(self, 0)
        for name, i in itertools.product(names, range(part.chunks)):
            if name in part.types:
                address = part.chunk(name, i).iterator.llvm_ptr
                when(part.inside(i), cute.arch.prefetch, address, cache_level="L2")

    def reduce(self, reducer: Reducer, operation: Operation, *terms: Term) -> list[Float32]:
        """Reduce each term over the whole row."""
        totals = zeros(len(terms), Float32)
        totals.fill(operation.identity)
        for part in self.parts():
            for k, values in enumerate(term(part) for term in terms):
                found = [totals[k]]
                for i in range(part.chunks):
                    chunk = functools.reduce(
                        operation.combine, (values[j, i] for j in range(part.vector))
                    )
                    found.append(select(part.inside(i), chunk, operation.identity))
                totals[k] = functools.reduce(operation.combine, found)
        reducer.reduce(operation, totals)
        return [totals[k] for k in range(len(terms))]


class Part:
    def __init__(self, row: Row, index: Int32 | int) -> None:
        block, self.vector, self.chunks = row.block, row.spec.vector, row.spec.chunks
        self.row, self.types, self.index, self.held = row, row.spec.types, index, row.held
        self.step = block.tiling.lanes * self.vector  # the columns from one chunk to the next
        self.integer = Int64 if row.spec.long else Int32  # that is enough for a column
        before = self.integer(index * block.cluster + block.rank) * (self.chunks * self.step)
        self.first = before + block.lane * self.vector
        left = cutlass.min(self.integer(row.width) - self.first, FAR)
        self._left = Int32(left) * Int32(row.inside)

    def __getitem__(self, name: str) -> cute.TensorSSA:
        """Return an operand's values in float32, as (vector, chunks). Past the end they are 0."""
        if name not in self.held and self.row.spec.long:
            self.held = self.held | {name: self.load(name)}  # for this part alone
        return widen(self.held[name])

    def inside(self, i: int) -> Boolean:
        return i * self.step < self._left

    def column(self, i: int) -> Int32 | Int64:
        return self.first + i * self.integer(self.step)

    def chunk(self, name: str, i: int) -> cute.Tensor:
        spec, dtype = self.row.spec, self.types[name]
        stride = ITEM_BYTES[dtype] * (self.row.block.strides[name][-1] if spec.vector == 1 else 1)
        address = self.row.starts[name] + Int64(self.column(i)) * stride
        return chunk_at(address, dtype, self.vector, not (spec.ragged and name in PARAMETERS))

    def registers(self, name: str) -> cute.Tensor:
        return zeros((self.vector, self.chunks), DTYPES[self.types[name]])

    def load(self, name: str) -> cute.Tensor:
        registers = self.registers(name)
        for i in range(self.chunks):
            when(self.inside(i), cute.autovec_copy, self.chunk(name, i), registers[None, i])
        return registers

    def store(self, name: str, values: cute.TensorSSA) -> None:
        rounded = round_to(values, self.types[name])
        for i in range(self.chunks):
            when(self.inside(i), cute.autovec_copy, rounded[None, i], self.chunk(name, i))


class Edges(Part):
    """The elements before a ragged row's first whole chunk, and after its last: two a lane."""

    def __init__(self, row: Row) -> None:
        self.row, self.types, self.held, self.vector, self.chunks = row, row.spec.types, {}, 1, 2

    def inside(self, i: int) -> Boolean:
        row, block = self.row, self.row.block
        end = block.width - row.head if i else 0
        return row.inside & (block.rank == 0) & (self.column(i) < end)

    def column(self, i: int) -> Int64:
        return self.row.block.lane + (self.row.width if i else -self.row.head)


class StagedPart(Part):
    """A part whose streamed operands wait in shared memory, in units of 16 bytes."""

    def stage(self, names: list[str]) -> None:
        """Copy by cp.async, or through the registers if a chunk is less than a unit."""
        if any(self.vector * ITEM_BYTES[self.types[name]] < CHUNK_BYTES for name in names):
            for name, registers in [(name, Part.load(self, name)) for name in names]:
                for unit, place in zip(_units(registers), self._places(name), strict=True):
                    cute.autovec_copy(unit, place)
            return
        operation = cute.nvgpu.cpasync.CopyG2SOp(cute.nvgpu.LoadCacheMode.GLOBAL)
        atom = cute.make_copy_atom(operation, Int32, num_bits_per_copy=8 * CHUNK_BYTES)
        for name in names:
            places = self._places(name)
            for i in range(self.chunks):
                for unit in _units(self.chunk(name, i)):
                    when(self.inside(i), cute.copy, atom, unit, next(places))

    def load(self, name: str) -> cute.Tensor:
        """Past the row's end a staged operand is garbage."""
        if name not in STREAMED:
            return super().load(name)
        registers = self.registers(name)
        for unit, place in zip(_units(registers), self._places(name), strict=True):
            cute.autovec_copy(place, unit)
        return registers

    def _places(self, name: str) -> Iterator[cute.Tensor]:
        block, held = self.row.block, self.chunks * self.vector
        streamed = (x for x in STREAMED if x in self.types)
        owners = [
            x for x in streamed for _ in range(held * ITEM_BYTES[self.types[x]] // CHUNK_BYTES)
        ]
        for i in (i for i, owner in enumerate(owners) if owner == name):
            unit = (self.index * len(owners) + i) * block.tiling.lanes + block.lane
            yield block.shared(Int32, EXCHANGE_BYTES + unit * CHUNK_BYTES, CHUNK_BYTES // 4)


def _units(tensor: cute.Tensor) -> list[cute.Tensor]:
    """Cut contiguous elements into runs of 16 bytes."""
    count = cute.size(tensor) * tensor.element_type.width // (8 * CHUNK_BYTES)
    words = cute.make_tensor(
        cute.recast_ptr(tensor.iterator, dtype=Int32), (CHUNK_BYTES // 4, count)
    )
    return [words[None, i] for i in range(count)]
