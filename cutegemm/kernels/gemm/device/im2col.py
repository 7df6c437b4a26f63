"""Loads a convolution's im2col matrix, which is never stored, by TMA's im2col mode.

A copy starts at one window and takes the same tap of so many windows in a row. It wraps round the
ends of rows and of images, and fills the padding with zeros.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int16, Int32, Int64, Uint32
from cutlass._mlir.dialects import llvm
from cutlass.experimental import primitives

from cutegemm.kernels.gemm.image import ITEM_BYTES, PANEL, Walk
from cutegemm.kernels.parts.scheduler import divisor_placeholder
from cutegemm.kernels.parts.tma import Boxes, Origin, Panels, Slot, TensorMap, encode


def placeholder() -> Walk:
    extents, strides = tuple(Int32(0) for _ in range(4)), tuple(Int64(0) for _ in range(3))
    pairs = [(Int32(0), Int32(0)) for _ in range(4)]
    taps, outputs, channels = ((divisor_placeholder(), divisor_placeholder()) for _ in range(3))
    return Walk._make((extents, strides, Int64(0), *pairs, taps, outputs, *channels))


def describe_image(walk: Walk, address: Int64, panels: Panels, pixels: Int32 | int) -> TensorMap:
    """Make a descriptor whose box is a panel's width of so many pixels.

    The DSL's function for this needs the box when it compiles, and its runtime does not export the
    driver's. So the driver makes a tiled map, and the fields of im2col mode are written into that,
    where the DSL's own code puts them. A test compares the result with the driver's.
    """
    strides = [stride * ITEM_BYTES for stride in walk.strides]
    handle = encode(address, panels, list(walk.extents), strides, [panels.width, 1, 1, 1])
    start = Int64(llvm.ptrtoint(Int64.mlir_type, handle.get_ptr().ir_value()))
    words = cute.make_tensor(cute.make_ptr(Int32, start, cutlass.AddressSpace.generic), 32)
    words[2] |= 1  # the mode
    words[13] |= walk.steps[0] - 1 << 3 | walk.steps[1] - 1 << 6
    words[14] = sum((x & 0xFF) << 8 * i for i, x in enumerate((*walk.lowers, *walk.uppers)))
    words[15], words[16] = Int32(pixels - 1), Int32(pixels * panels.width * ITEM_BYTES)
    return TensorMap(handle, windowed=False)


def find_tap(walk: Walk, k: Int32) -> tuple[Int32, tuple[Int32, Int32]]:
    """Return the first channel, and the tap, of the panel that starts at a column of the matrix.

    A last step may run past the last tap. Channels that do not exist then give zeros: a zero in the
    weight alone would turn an infinity in the image into NaN.
    """
    tap, panel = walk.panels.divmod(Uint32(k) // PANEL)
    row, column = walk.taps[0].divmod(tap)
    panel = Uint32(cutlass.select_(row < walk.taps[1].value, panel, walk.panels.value))
    return Int32(panel * PANEL), (Int32(column), Int32(row))


@dataclass(frozen=True)
class ImageBoxes(Boxes):
    """An origin has the channel along the major mode, the pixel across it, and the tap as batch."""

    walk: Walk

    def load(
        self, origin: Origin, slot: Slot, barrier: cute.Pointer, receivers: Int16 | None = None
    ) -> None:
        channel, pixel = origin[self.panels.major], origin[1 - self.panels.major]
        primitives.cp_async_bulk_tensor_shared_cluster_global(
            self._address(slot, cutlass.AddressSpace.dsmem),
            self.tensor_map.handle.get_ptr(),
            [Int32(x) for x in (channel, *self.walk.window(Uint32(pixel)))],
            barrier.to_llvm_ptr(),
            [Int16(tap * x) for tap, x in zip(origin.batch, self.walk.dilations, strict=True)],
            multicast_mask=receivers,
            l2_cache_hint=self.policy,
            mode=primitives.TMALoadMode.IM2COL,
        )

    def prefetch(self, origin: Origin) -> None:
        """Do nothing: the kernel before is still writing the image."""
