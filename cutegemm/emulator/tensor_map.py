"""TMA's tensor maps: the 128 bytes that the host makes, and the addresses of a box."""

import functools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cutegemm.emulator.lanes import Array

SIZE = 128
UNIT = 16  # TMA moves this many bytes at a time
MAX_RANK = 5

# The DSL writes a map's bytes itself, with no call to the driver, so this is the hardware's layout:
# address, flags, strides (their low words, then their top four bits), extents - 1, steps - 1 and
# box - 1. The flags hold the mode, the rank, the element type, the interleave, the swizzle and the
# fill. In im2col mode the box's channels are followed by the two corners, and then by its pixels.
_FIELDS = struct.Struct("<QI4II5IHx7s")
_IM2COL_BOX = struct.Struct("<BHHH")
_ITEM_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2)  # by the hardware's code for the type
_IM2COL, _TF32 = 1, 1 << 16


class Walk(NamedTuple):
    """How im2col mode goes from pixel to pixel. Each field has a number for W, H and D, if any.

    The walk covers a bounding box, whose corners are given as offsets from the image's own.
    """

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]

    @property
    def bits(self) -> int:
        """The width of a corner's field, and of an instruction's offset."""
        return 16 // len(self.steps)

    def counts(self, extents: Sequence[int]) -> list[int]:
        sides = zip(extents, *self, strict=True)
        return [-(-(extent + upper - lower) // step) for extent, lower, upper, step in sides]


@dataclass(frozen=True)
class TensorMap:
    """The innermost mode comes first. It is contiguous, so `strides` are those of the others."""

    address: int
    item_bytes: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    box: tuple[int, ...]  # in im2col mode, channels and pixels
    swizzle: int  # the bytes in a swizzled row: 32, 64, 128, or 0 for none
    walk: Walk | None = None  # in im2col mode
    tf32: bool = False  # whether a load rounds float32 to TF32

    def objection(self) -> str | None:
        """Why the driver would refuse this map, if it would."""
        row, most = self.box[0] * self.item_bytes, (256, 1024) if self.walk else (256,) * MAX_RANK
        rules = {
            f"its address, {self.address:#x}, is no multiple of 16": self.address % UNIT,
            f"its extents, {self.extents}, are not all from 1 to 2^32": not all(
                0 < extent <= 2**32 for extent in self.extents
            ),
            f"its strides, {self.strides} bytes, are not all multiples of 16 below 2^40": any(
                stride % UNIT or stride >= 2**40 for stride in self.strides
            ),
            f"its box, {self.box}, is not from 1 to 256 in each mode": not all(
                0 < extent <= limit for extent, limit in zip(self.box, most, strict=False)
            ),
            f"its box's rows, of {row} bytes, are no multiple of 16": row % UNIT,
            f"its box's rows, of {row} bytes, are wider than its swizzle": 0 < self.swizzle < row,
        }
        if walk := self.walk:
            half = 1 << walk.bits - 1
            rules |= {
                f"its corners, {walk[:2]}, are not all from {-half} to {half - 1}": not all(
                    -half <= corner < half for corner in walk.lower + walk.upper
                ),
                f"its steps, {walk.steps}, are not all from 1 to 8": not all(
                    0 < step <= 8 for step in walk.steps
                ),
                "its bounding box is empty": 0 in walk.steps
                or min(walk.counts(self.extents[1:-1])) < 1,
            }
        return next((reason for reason, broken in rules.items() if broken), None)

    def pack(self) -> bytes:
        rank, pad = len(self.extents), [0] * (MAX_RANK - len(self.extents))
        swizzle = (0, 32, 64, 128).index(self.swizzle)
        flags = (rank - 1) << 4 | _ITEM_BYTES.index(self.item_bytes) << 7 | swizzle << 13
        flags |= _TF32 * self.tf32 | _IM2COL * bool(self.walk)
        units = [stride // UNIT for stride in self.strides] + pad
        lows, tops = (unit % 2**32 for unit in units), _join([unit >> 32 for unit in units], 4)
        extents, sizes = ([each - 1 for each in sizes] for sizes in (self.extents, self.box))
        if walk := self.walk:
            corners = (_join(corner, walk.bits) for corner in walk[:2])
            box = _IM2COL_BOX.pack(sizes[0], *corners, sizes[1])
        else:
            box = bytes(sizes)
        steps = _join([0, *(step - 1 for step in walk.steps)], 3) if walk else 0
        fields = self.address, flags, *lows, tops, *extents, *pad, steps, box
        return _FIELDS.pack(*fields).ljust(SIZE, b"\0")

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def unpack(data: bytes) -> "TensorMap | None":
        """None for zeros, a tiled map with steps, and any with an interleave or a fill of NaN."""
        address, flags, *fields, steps, box = _FIELDS.unpack_from(data)
        lows, tops, extents = fields[:4], _split(fields[4], 4, 4), fields[5:]
        rank, code, swizzle = (flags >> 4 & 7) + 1, flags >> 7 & 15, flags >> 13 & 3
        is_im2col, walk, sizes = flags & _IM2COL, None, box[:rank]
        is_known = not flags & 0x980C and rank <= MAX_RANK and code < len(_ITEM_BYTES)
        if not (is_known and any(data)) or (rank < 3 if is_im2col else steps):
            return None
        if is_im2col:
            (channels, *corners, pixels), bits = _IM2COL_BOX.unpack(box), 16 // (rank - 2)
            lower, upper = (
                tuple(x - (x >> bits - 1 << bits) for x in _split(corner, bits, rank - 2))
                for corner in corners
            )
            walk = Walk(lower, upper, tuple(x + 1 for x in _split(steps, 3, rank)[1:-1]))
            sizes = channels, pixels
        strides = [(low + (top << 32)) * UNIT for low, top in zip(lows, tops, strict=True)]
        return TensorMap(
            address,
            _ITEM_BYTES[code],
            tuple(each + 1 for each in extents[:rank]),
            tuple(strides[: rank - 1]),
            tuple(each + 1 for each in sizes),
            16 << swizzle if swizzle else 0,
            walk,
            bool(flags & _TF32),
        )

    def starts_on_walk(self, corner: Sequence[int]) -> bool:
        """Whether an im2col load starts on one of the pixels that the walk visits."""
        assert self.walk is not None
        (lowers, _, steps), counts = self.walk, self.walk.counts(self.extents[1:-1])
        sides = zip(corner[1:-1], lowers, steps, counts, strict=True)
        return all(x in range(lower, lower + count * step, step) for x, lower, step, count in sides)

    def _lines(self, corner: list[int], offsets: Sequence[int]) -> list[Array]:
        """Return the coordinates of a box's lines, in each mode but the innermost."""
        if self.walk is None:
            places = np.unravel_index(np.arange(math.prod(self.box[1:])), self.box[1:], order="F")
            return [first + place for first, place in zip(corner[1:], places, strict=True)]
        (lowers, _, steps), carry, found = self.walk, np.arange(self.box[1]), []
        counts = self.walk.counts(self.extents[1:-1])
        for first, lower, step, count, offset in zip(
            corner[1:-1], lowers, steps, counts, offsets, strict=True
        ):
            carry, place = np.divmod(carry + (first - lower) // step, count)
            found.append(lower + place * step + offset % 2**self.walk.bits)
        return [*found, corner[-1] + carry]

    def units(
        self, corner: list[int], start: int, offsets: Sequence[int] = ()
    ) -> tuple[Array, Array, Array]:
        """For each 16 bytes of the box at `corner`: their address in global memory, how many of
        them lie inside the tensor, and their offset in a buffer of shared memory at `start`.

        An im2col load adds `offsets` to each pixel of its walk."""
        row_bytes = self.box[0] * self.item_bytes
        within = np.arange(0, row_bytes, UNIT)
        along = corner[0] * self.item_bytes + within
        sizes = (self.extents[0] * self.item_bytes - along).clip(0, UNIT) * (along >= 0)
        addresses = (self.address + along)[None]
        lines = self._lines(corner, offsets) if self.strides else []
        for index, extent, stride in zip(lines, self.extents[1:], self.strides, strict=True):
            addresses = addresses + index[:, None] * stride  # it wraps round 64 bits, as TMA does
            sizes = sizes * ((index >= 0) & (index < extent))[:, None]
        places = start + np.arange(len(addresses))[:, None] * (self.swizzle or row_bytes) + within
        return addresses.ravel(), sizes.ravel(), swizzled(places.ravel(), self.swizzle)


def _join(numbers: Sequence[int], bits: int) -> int:
    return sum(number % 2**bits << bits * i for i, number in enumerate(numbers))


def _split(word: int, bits: int, count: int) -> list[int]:
    return [(word >> bits * i) % 2**bits for i in range(count)]


def swizzled(offsets: Array, swizzle: int) -> Array:
    """XOR an address's bits from 7 up into those from 4 up: 1, 2 or 3 of them."""
    return offsets ^ (offsets >> 3 & swizzle - UNIT) if swizzle else offsets
