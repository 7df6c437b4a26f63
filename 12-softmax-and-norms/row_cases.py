"""Note 12's operators: their tensors, their references, their error bounds and their peers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import torch
import torch.nn.functional as F

from cutegemm import lab
from cutegemm.lab.case import Setting, normal_source

VECTOR = 8  # elements in one load of 16 bytes
TILE = 128  # rows and columns of a GEMM's tile
EPS = 1e-5

_Rows = TypeVar("_Rows", bound="Rows")


@dataclass(frozen=True)
class Operands(lab.Tensors):
    """In the order of `Problem` in softmax_and_norms.cu."""

    SCRATCH = ("hidden", "normalised", "squares")

    x: torch.Tensor  # (M, N)
    weight: torch.Tensor | None  # (N), of either norm
    bias: torch.Tensor | None  # (N), of LayerNorm
    out: torch.Tensor  # (M, N)
    residual: torch.Tensor | None = None  # (M, N). From here on, in steps 6 and 7 only
    w1: torch.Tensor | None = None  # (N, N)
    w2: torch.Tensor | None = None  # (N, N)
    hidden: torch.Tensor | None = None  # (M, N)
    normalised: torch.Tensor | None = None  # (M, N), in step 6
    squares: torch.Tensor | None = None  # (tiles along a row, M), in float32, in step 7

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(self.x.shape)


@dataclass(frozen=True)
class Rows(lab.BaseCase):
    """A softmax or a norm of each of M rows of N elements."""

    EXTENTS = ("M", "N")

    operator: str  # "Softmax", "RmsNorm" or "LayerNorm": the name of its summary in the kernels
    m: int
    n: int
    settings: Mapping[str, Setting] = field(default_factory=dict)
    dtype: torch.dtype = field(default=torch.bfloat16, init=False)
    tolerance: float = field(default=1e-3, init=False)

    def __post_init__(self) -> None:
        if self.operator not in ("Softmax", "RmsNorm", "LayerNorm"):
            raise ValueError(f"there is no operator {self.operator!r}")
        if min(self.shape) < 1:
            raise ValueError(f"every extent must be positive, unlike {self.title}")
        if self.n % VECTOR:
            raise ValueError(f"rows are read 16 bytes at a time: make N a multiple of {VECTOR}")

    @property
    def steps(self) -> range:
        """The steps that compute this operator."""
        return range(1 if self.operator == "Softmax" else 2, 6)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.m, self.n

    def resized(self: _Rows, *shape: int) -> _Rows:
        m, n = shape
        return replace(self, m=m, n=n)

    @property
    def traits(self) -> list[str]:
        return [self.operator, "bf16"]

    @property
    def flops(self) -> int:
        return 0

    @property
    def floor_bytes(self) -> int:
        return 2 * self.m * self.n * self.dtype.itemsize

    @property
    def constants(self) -> Mapping[str, Setting]:
        return {"summary": self.operator}

    @property
    def scalars(self) -> Mapping[str, int | float]:
        return {"eps": EPS}

    def extents(self, dynamic: bool) -> tuple[int | lab.Symbol, int | lab.Symbol]:
        return (lab.Symbol(), lab.Symbol(VECTOR)) if dynamic else (self.m, self.n)

    def placeholders(self, dynamic: bool) -> Mapping[str, lab.Placeholder | None]:
        m, n = self.extents(dynamic)
        matrix, row = lab.Placeholder(self.dtype, (m, n)), lab.Placeholder(self.dtype, (n,))
        return {
            "x": matrix,
            "weight": None if self.operator == "Softmax" else row,
            "bias": row if self.operator == "LayerNorm" else None,
            "out": matrix,
            **dict.fromkeys(("residual", "w1", "w2", *Operands.SCRATCH)),
        }

    def operands(self, device: str) -> Operands:
        normal = partial(normal_source(device), self.dtype)
        x = normal(self.m, self.n)
        weight = None if self.operator == "Softmax" else normal(self.n)
        bias = normal(self.n) if self.operator == "LayerNorm" else None
        return Operands(x, weight, bias, torch.empty_like(x))

    def by_torch(self, x: Operands) -> torch.Tensor:
        if self.operator == "Softmax":
            return x.x.softmax(-1)
        if self.operator == "RmsNorm":
            return F.rms_norm(x.x, (self.n,), x.weight, EPS)
        return F.layer_norm(x.x, (self.n,), x.weight, x.bias, EPS)

    def in_float32(self, x: Operands) -> torch.Tensor:
        inputs = {name: t.float() for name, t in vars(x).items() if t is not None}
        return self.by_torch(replace(x, **inputs))

    def reference(self, x: Operands) -> torch.Tensor:
        return self.in_float32(x).to(self.dtype)

    def peer(self, walk: Sequence[Operands]) -> lab.Peer:
        return lab.Peer("torch", [partial(self.by_torch, x) for x in walk])


@dataclass(frozen=True)
class Chain(Rows):
    """`rms_norm(x @ w1.T + residual) @ w2.T`. The norm's weight has been folded into `w2`."""

    fused: bool = False  # step 7, which has no kernel for the norm

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.operator != "RmsNorm":
            raise ValueError(f"only RmsNorm can stand between the products, not {self.operator}")
        # The RE of two or three independent roundings. The README derives it.
        unit_roundoff, roundings = torch.finfo(self.dtype).eps / 2, 2 if self.fused else 3
        object.__setattr__(self, "tolerance", unit_roundoff * math.sqrt(roundings / 3))

    @property
    def steps(self) -> range:
        return range(6, 8)

    @property
    def traits(self) -> list[str]:
        return ["RmsNorm between two GEMMs", "bf16"]

    @property
    def flops(self) -> int:
        return 4 * self.m * self.n * self.n

    @property
    def floor_bytes(self) -> int:
        return 0

    @property
    def launches(self) -> int:
        return 2 if self.fused else 3

    @property
    def tiles_n(self) -> int:
        return -(-self.n // TILE)

    def placeholders(self, dynamic: bool) -> Mapping[str, lab.Placeholder | None]:
        m, n = self.extents(dynamic)
        matrix, square = lab.Placeholder(self.dtype, (m, n)), lab.Placeholder(self.dtype, (n, n))
        squares = lab.Placeholder(torch.float32, (lab.Symbol() if dynamic else self.tiles_n, m))
        return {
            **dict.fromkeys(("weight", "bias")),
            **dict.fromkeys(("x", "out", "residual", "hidden"), matrix),
            **dict.fromkeys(("w1", "w2"), square),
            "normalised": None if self.fused else matrix,
            "squares": squares if self.fused else None,
        }

    def operands(self, device: str) -> Operands:
        normal = partial(normal_source(device), self.dtype)
        x, residual = normal(self.m, self.n), normal(self.m, self.n)
        w1, w2 = (normal(self.n, self.n, scale=self.n**-0.5) for _ in range(2))
        hidden = torch.full_like(x, math.nan)
        common = Operands(x, None, None, torch.empty_like(x), residual, w1, w2, hidden)
        if not self.fused:
            return replace(common, normalised=hidden.clone())
        return replace(common, squares=torch.full((self.tiles_n, self.m), math.nan, device=device))

    def by_torch(self, x: Operands) -> torch.Tensor:
        assert x.residual is not None and x.w1 is not None and x.w2 is not None
        hidden = torch.addmm(x.residual, x.x, x.w1.T)
        return F.rms_norm(hidden, (self.n,), eps=EPS) @ x.w2.T

    def reference(self, x: Operands) -> torch.Tensor:
        """Not rounded, because the kernels round in the middle too."""
        return self.in_float32(x)
