"""Tensors as TMA sees them: a descriptor, swizzled buffers in shared memory, and boxes.

A buffer is a row of panels, each as wide as the swizzle along the major mode. A panel is a
stack of lines, and one copy moves a box: some lines of one panel.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int8, Int16, Int32, Int64, Numeric
from cutlass._mlir.dialects import cuda as cuda_dialect
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import warpgroup
from cutlass.experimental import cuda, primitives

from cutegemm.kernels.parts.hardware import TMA_ALIGNMENT
from cutegemm.kernels.parts.schedule import EVICT_NORMAL

WINDOW = 2**30


class Panels(NamedTuple):
    """The layout of a set of swizzled buffers in shared memory."""

    dtype: type[Numeric]
    shape: tuple[Any, int, int]  # (ROWS, COLUMNS, BUFFER)
    major: int  # the contiguous mode, in the buffers as in global memory
    width: int

    @property
    def lines(self) -> Int32 | int:
        return self.shape[1 - self.major]

    @property
    def swizzle_bytes(self) -> int:
        """The swizzle's width, or 0 for a width that no swizzle has."""
        return self.width * self.dtype.width // 8 if self.width.bit_count() == 1 else 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def buffer_size(self) -> Int32 | int:
        return self.shape[0] * self.shape[1]

    def at(self, pointer: cute.Pointer) -> cute.Tensor:
        order = (0, 1, 2) if self.major else (1, 0, 2)
        if not self.swizzle_bytes:
            return cute.make_tensor(pointer, cute.make_ordered_layout(self.shape, (1, 0, 2)))
        kind = warpgroup.SmemLayoutAtomKind[f"{'K' if self.major else 'MN'}_SW{self.swizzle_bytes}"]
        atom = warpgroup.make_smem_layout_atom(kind, self.dtype)
        layout = cute.tile_to_shape(atom, self.shape, order)
        # The hardware swizzles addresses, not offsets, so the swizzle goes on the pointer.
        return cute.make_tensor(cute.recast_ptr(pointer, layout.inner), layout.outer)


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. It is made on the host, and passed to the kernel by value.

    TMA clips a box only at the tensor's edge. To clip at a group's end, a `windowed` map sees
    WINDOW lines that end there. Its inner batch mode steps that many lines back, by an offset that
    wraps round 64 bits, and its outer one slides the window down, a line at a time. The idea is
    that of Triton's ragged descriptors. A base address before the tensor would be simpler, but a
    load faults if that address is not mapped.
    """

    handle: cuda.TensorMap
    windowed: bool

    @staticmethod
    def of(
        tensor: cute.Tensor,
        panels: Panels,
        lines: Int32 | int,
        windowed: bool = False,
        length: Int32 | None = None,
    ) -> "TensorMap":
        """`tensor` is (ROWS, COLUMNS, INNER_BATCH, OUTER_BATCH), and a box has `lines` lines.

        With a `length` it takes only the start of each. They still lie a swizzle's width apart.
        """
        modes, item_bytes = (panels.major, 1 - panels.major, 2, 3), panels.dtype.width // 8
        extents = [tensor.shape[mode] for mode in modes]
        strides = [Int64(tensor.stride[mode]) * item_bytes for mode in modes[1:]]
        if windowed:
            extents[1:] = WINDOW, WINDOW + 1, extents[1] + 1
            strides[1:] = 2**64 // WINDOW - strides[0], strides[0]
        box = [panels.width if length is None else length, lines, 1, 1]
        return TensorMap(encode(tensor.iterator.toint(), panels, extents, strides, box), windowed)

    def prefetch_descriptor(self) -> None:
        primitives.prefetch_tensormap(self.handle.get_ptr())

    def boxes(
        self, panels: Panels, memory: cute.Pointer, lines: Int32 | int, policy: Int64
    ) -> "Boxes":
        return Boxes(self, panels, memory, lines, policy)

    # The DSL's protocol for a kernel's argument. TMA reads this one where the launch has put it.
    def __extract_mlir_values__(self) -> list:
        return [self.handle.value]

    def __new_from_mlir_values__(self, values: list) -> "TensorMap":
        return replace(self, handle=replace(self.handle, value=values[0]))

    def __extract_mlir_attributes__(self) -> list:
        return cutlass.grid_constant.__extract_mlir_attributes__()


def encode(address: Int64, panels: Panels, extents: list, strides: list, box: list) -> Any:
    """Make a descriptor. The contiguous mode comes first, and the others' strides are in bytes."""
    swizzle = f"s{panels.swizzle_bytes}b" if panels.swizzle_bytes else "none"
    handle = cuda.create_tensor_map_tiled(
        address,
        panels.dtype,
        [Int64(extent) for extent in extents],
        [stride // TMA_ALIGNMENT for stride in strides],
        box,
        swizzle=cuda.TensorMapSwizzle[swizzle],
        l2_promotion=cuda.TensorMapL2Promotion.l2_128b,
    )
    # The driver refuses a map after an earlier CUDA error. The DSL follows the encoding with an
    # assertion, which would abort the process: have the call raise instead.
    status = handle.value.owner.results[0]
    for use in list(status.uses):
        use.owner.erase()
    cuda_dialect.return_if_error([cuda_dialect.cast(Int32.mlir_type, status)])
    return replace(handle, box_dims=())


class Origin(NamedTuple):
    """A box's first element in global memory."""

    row: Int32
    column: Int32
    batch: tuple
    end: Int32 | None = None  # with a windowed map, the first line that is left out


class Slot(NamedTuple):
    """A box's place in shared memory."""

    buffer: Int32 | int
    panel: int = 0
    line: Int32 | int = 0


@dataclass(frozen=True)
class Boxes:
    """The TMA copies between a tensor and its buffers. One lane makes each call.

    A load fills what lies outside the tensor with zeros and a store drops it, so ragged edges
    need no code. But a store drops only whole units of 16 bytes: a row has to end on one.
    """

    tensor_map: cutlass.Constexpr[TensorMap]
    panels: cutlass.Constexpr[Panels]
    memory: cute.Pointer
    lines: Int32 | int
    policy: Int64

    def load(
        self, origin: Origin, slot: Slot, barrier: cute.Pointer, receivers: Int16 | None = None
    ) -> None:
        """`receivers` masks the ranks of the blocks that a multicast goes to."""
        descriptor, origin = self._source(origin)
        primitives.cp_async_bulk_tensor_shared_cluster_global(
            self._address(slot, cutlass.AddressSpace.dsmem),
            descriptor,
            self._coordinates(origin),
            barrier.to_llvm_ptr(),
            [],
            multicast_mask=receivers,
            l2_cache_hint=self.policy,
        )

    def prefetch(self, origin: Origin) -> None:
        """Fetch a box into L2. With evict-first, its lines could be gone before their load."""
        descriptor, coordinates = self.tensor_map.handle.get_ptr(), self._coordinates(origin)
        primitives.cp_async_bulk_tensor_prefetch(
            descriptor, coordinates, [], l2_cache_hint=Int64(EVICT_NORMAL)
        )

    def store(
        self, slot: Slot, origin: Origin, unless: tuple[Boolean, TensorMap] | None = None
    ) -> None:
        """Store a box. `unless` holds a condition, and the map to use instead if it is true."""
        descriptor, coordinates = self.tensor_map.handle.get_ptr(), self._coordinates(origin)
        if unless is not None:
            descriptor = self._either(*unless)
        primitives.cp_async_bulk_tensor_global_shared_cta(
            descriptor,
            self._address(slot, cutlass.AddressSpace.smem),
            coordinates,
            l2_cache_hint=self.policy,
        )

    def _source(self, origin: Origin) -> tuple[Any, Origin]:
        return self.tensor_map.handle.get_ptr(), origin

    def _either(self, condition: Boolean, other: TensorMap) -> Any:
        maps = (each.handle.get_ptr().ir_value() for each in (other, self.tensor_map))
        return llvm.select(condition.ir_value(), *maps)

    def _address(self, slot: Slot, space: cutlass.AddressSpace) -> Any:
        """A block's own shared memory has the same addresses in its cluster's."""
        panels = self.panels
        start = slot.buffer * panels.buffer_size
        pointer = self.memory + start + (slot.panel * panels.lines + slot.line) * panels.width
        return cute.make_ptr(Int8, pointer.toint(), space).to_llvm_ptr()

    def _coordinates(self, origin: Origin) -> list[Int32]:
        along, line, (inner, outer) = (
            origin[self.panels.major],
            origin[1 - self.panels.major],
            origin.batch,
        )
        if self.tensor_map.windowed:
            assert origin.end is not None
            inside = cutlass.max(cutlass.min(origin.end - line, self.lines), 0)
            line, inner, outer = WINDOW - inside, WINDOW, line + inside
        return [Int32(each) for each in (along, line, inner, outer)]


@dataclass(frozen=True)
class TailedBoxes(Boxes):
    """Loads the columns from `start` on from a second tensor."""

    tail: cutlass.Constexpr[TensorMap]
    start: Int32

    def _source(self, origin: Origin) -> tuple[Any, Origin]:
        is_beyond = origin.column >= self.start
        column = origin.column - self.start * Int32(is_beyond)
        return self._either(is_beyond, self.tail), origin._replace(column=column)
