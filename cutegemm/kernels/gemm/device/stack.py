"""The kernel of `Stack`. A thread writes the same 16 bytes of one row after another."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, Uint16, Uint32

from cutegemm.kernels.gemm.copies import IN_FLIGHT, THREADS, StackGeometry
from cutegemm.kernels.gemm.device import im2col
from cutegemm.kernels.gemm.image import ITEM_BYTES, VECTOR, Walk
from cutegemm.kernels.parts.memory import at
from cutegemm.kernels.parts.scheduler import divisor_placeholder

NOWHERE = 2**31 - 1  # a row that no image has, from wherever a window starts


class Element(NamedTuple):
    """Where a column of the matrix lies, counted from the start of a window."""

    x: Uint32
    y: Uint32
    address: Int64  # for the window at the first pixel


def host_function() -> tuple[Callable, tuple]:
    @cute.jit
    def launch(source: Int64, target: Int64, geometry: StackGeometry, stream: CUstream) -> None:
        stack_kernel.set_name_prefix("cutegemm_stack")
        stack_kernel(source, target, geometry).launch(
            grid=(Int32(geometry.groups.value * geometry.pixel_blocks), 1, 1),
            block=(THREADS, 1, 1),
            stream=stream,
            use_pdl=True,
        )

    divisors = divisor_placeholder(), divisor_placeholder()
    sizes = Uint32(0), Uint32(0), *divisors, Uint32(0), Uint32(0)
    return launch, (Int64(0), Int64(0), StackGeometry._make((im2col.placeholder(), *sizes)))


@cute.kernel
def stack_kernel(source: Int64, target: Int64, geometry: StackGeometry) -> None:
    block, group = geometry.groups.divmod(Uint32(cute.arch.block_idx()[0]))
    own, lane = geometry.lanes.divmod(Uint32(cute.arch.thread_idx()[0]))
    walk, vector = geometry.walk, group * geometry.lanes.value + lane
    elements = [_locate(source, walk, vector * VECTOR + i) for i in range(VECTOR)]
    cute.arch.griddepcontrol_wait()  # the kernel before may still write the image
    cute.arch.griddepcontrol_launch_dependents()

    if (own < geometry.block_pixels) & (vector < geometry.vectors):
        first = Int32(block * geometry.block_pixels + own)
        stride = Int32(geometry.pixel_blocks * geometry.block_pixels)
        for start in cutlass.range(first, Int32(geometry.pixels), IN_FLIGHT * stride, unroll=1):
            pixels = [Uint32(start + i * stride) for i in range(IN_FLIGHT)]
            rows = [_gather(walk, elements, x, x < geometry.pixels) for x in pixels]
            for i in cutlass.range_constexpr(IN_FLIGHT):
                if pixels[i] < geometry.pixels:
                    index = Int64(pixels[i]) * Int64(geometry.vectors) + Int64(vector)
                    cute.autovec_copy(rows[i], at(target, Uint16, index * VECTOR, VECTOR))


@cute.jit
def _gather(walk: Walk, elements: list, pixel: Uint32, exists: Boolean) -> cute.Tensor:
    x, y, image = walk.window(pixel)
    start = ITEM_BYTES * (_offset(walk, Int32(x), Int32(y)) + Int64(image) * walk.strides[2])
    values = cute.make_rmem_tensor(VECTOR, Uint16)
    values.fill(0)
    for i in cutlass.range_constexpr(VECTOR):
        if exists & _is_inside(walk, Uint32(x) + elements[i].x, Uint32(y) + elements[i].y):
            values[i] = at(start + elements[i].address, Uint16, 0)[0]
    return values


def _locate(source: Int64, walk: Walk, column: Uint32) -> Element:
    tap, channel = walk.channels.divmod(column)
    down, across = walk.taps[0].divmod(tap)
    x, y = Int32(across) * walk.dilations[0], Int32(down) * walk.dilations[1]
    address = source + ITEM_BYTES * (_offset(walk, x, y) + Int64(channel) * walk.channel_stride)
    is_padding = down >= walk.taps[1].value
    return Element(Uint32(x), Uint32(cutlass.select_(is_padding, Int32(NOWHERE), y)), address)


def _offset(walk: Walk, x: Int32, y: Int32) -> Int64:
    return Int64(x) * walk.strides[0] + Int64(y) * walk.strides[1]


def _is_inside(walk: Walk, x: Uint32, y: Uint32) -> Boolean:
    """Unsigned, a place before the image's start is beyond its end."""
    return (x < Uint32(walk.extents[1])) & (y < Uint32(walk.extents[2]))
