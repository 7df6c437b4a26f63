"""How a weight of 4 or 8 bits lies in memory for the kernel. This layout is never stored.

It is cut into blocks of 64 rows by 128 along K. A block holds its codes in the order in which a
warpgroup's threads take them into wgmma's registers, and then its scales. So one bulk copy brings
all that a step needs, and a thread reads its codes as whole vectors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast, get_args

from cutegemm.kernels.parts.hardware import WGMMA_ROWS

Code = Literal["int4", "fp4", "nf4", "int8", "fp8"]

BLOCK_ROWS, BLOCK_DEPTH = WGMMA_ROWS, 128
PADDED_DEPTH = 256  # K is padded to a multiple of the longest step
ROW_PAIRS = BLOCK_ROWS // 2  # a thread has two rows, which are 8 apart
GROUPS = (16, 32, 64, 128)

# What the 16 codes stand for: E2M1, and QLoRA's quantiles of the normal distribution.
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
TABLES: dict[str, tuple[float, ...]] = {
    "fp4": (*_E2M1, *(-x for x in _E2M1)),
    "nf4": (
        *(-1.0, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004),
        *(0.0, 0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700),
        *(0.72295684, 1.0),
    ),
}


class Packing(NamedTuple):
    """An element is `(code - zero) * scale`, or its code's value times the scale, rounded once.

    Beside 4-bit codes the scales have the activations' type, and beside 8-bit ones they are
    float32. Without zero points of its own, an integer's is half its range. fp8 is e4m3.
    """

    code: Code
    group: int  # elements along K that share a scale. A longer group repeats its scale.
    zeros: bool = False

    @staticmethod
    def parse(text: str) -> "Packing":
        """Read what `str` has written, such as "int4/128/zeros"."""
        code, group, *zeros = text.split("/") if "/" in text else (text, "")
        may_follow = ([], ["zeros"]) if code in ("int4", "int8") else ([],)
        if code not in get_args(Code) or group not in map(str, GROUPS) or zeros not in may_follow:
            raise ValueError(f"packing is {text!r}: pass one such as 'int4/128/zeros' or 'fp8/128'")
        return Packing(cast(Code, code), int(group), bool(zeros))

    def __str__(self) -> str:
        return f"{self.code}/{self.group}{'/zeros' * self.zeros}"

    @property
    def bits(self) -> int:
        return int(self.code[-1])

    @property
    def code_bytes(self) -> int:
        """Of a block."""
        return BLOCK_ROWS * BLOCK_DEPTH * self.bits // 8

    @property
    def pair_words(self) -> int:
        """The 32-bit words with the scales of two rows in one group, and then any zero points."""
        return self.bits // 4 * (1 + self.zeros)

    @property
    def block_bytes(self) -> int:
        return self.code_bytes + 4 * self.pair_words * ROW_PAIRS * (BLOCK_DEPTH // self.group)

    def shape(self, rows: int, depth: int) -> tuple[int, int, int]:
        """Return the shape of a packed matrix, in bytes."""
        blocks = -(-depth // PADDED_DEPTH) * (PADDED_DEPTH // BLOCK_DEPTH)
        return -(-rows // BLOCK_ROWS), blocks, self.block_bytes


@dataclass(frozen=True)
class UnpackSpec:
    """The kernel that writes a whole packed weight out in 16 bits."""

    packing: Packing
    dtype: str

    def host_function(self) -> tuple[Callable, tuple]:
        from cutegemm.kernels.gemm.device.unpack import host_function

        return host_function(self)
