"""The cases that both languages run: note 08's products, and softmaxes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from cutegemm import lab
from cutegemm.lab.case import TYPE_NAMES, Setting, normal_source

LONGEST_ROW = 32768  # in float32, half of an SM's registers


@dataclass(frozen=True)
class Rows(lab.Tensors):
    x: torch.Tensor
    out: torch.Tensor

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(self.x.shape)


@dataclass(frozen=True)
class Softmax(lab.BaseCase):
    """The softmax of each of M rows of N elements."""

    EXTENTS = ("M", "N")

    m: int
    n: int
    dtype: torch.dtype = torch.bfloat16
    settings: Mapping[str, Setting] = field(default_factory=dict)
    tolerance: float = 1e-3

    def __post_init__(self) -> None:
        if self.m < 1 or self.n % 8 or not 0 < self.n <= LONGEST_ROW:
            raise ValueError(
                f"M must be positive, and N a multiple of 8 up to {LONGEST_ROW}: a row is one tile"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.m, self.n

    @property
    def width(self) -> int:
        """The length of a row's tile. In both languages a tile's extents are powers of two."""
        return 1 << (self.n - 1).bit_length()

    def resized(self, *shape: int) -> "Softmax":
        return replace(self, m=shape[0], n=shape[1])

    @property
    def traits(self) -> list[str]:
        return ["Softmax", TYPE_NAMES[self.dtype]]

    @property
    def flops(self) -> int:
        return 0

    @property
    def floor_bytes(self) -> int:
        return 2 * self.m * self.n * self.dtype.itemsize

    @property
    def constants(self) -> Mapping[str, Setting]:
        return {}

    def placeholders(self, dynamic: bool) -> Mapping[str, lab.Placeholder]:
        return dict.fromkeys(("x", "out"), lab.Placeholder(self.dtype, self.shape))

    def operands(self, device: str) -> Rows:
        x = normal_source(device)(self.dtype, self.m, self.n)
        return Rows(x, torch.empty_like(x))

    def reference(self, x: Rows) -> torch.Tensor:
        return x.x.float().softmax(-1).to(self.dtype)

    def peer(self, walk: Sequence[Rows]) -> lab.Peer:
        return lab.Peer("torch", [partial(torch.softmax, y.x, -1) for y in walk])


def validate_gemm(spec: lab.Spec) -> None:
    if spec.case.n % 8 or spec.case.k % 8:
        raise ValueError("rows are moved 16 bytes at a time: make N and K multiples of 8")


GEMMS = [  # note 08's
    lab.Case(4096, 4096, 4096, torch.bfloat16),
    lab.Case(4096, 4096, 4096, torch.bfloat16, c=True, bias=True, activation="gelu_tanh"),
    lab.Case(2601, 3400, 1080, torch.bfloat16, c=True, bias=True, activation="gelu_tanh"),
]
SOFTMAXES = [Softmax(16384, 4096), Softmax(20001, 3000)]  # the first is note 12's
