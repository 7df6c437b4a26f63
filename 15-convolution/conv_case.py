"""A convolution as a note's operator: its tensors, its reference and its peer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.nn.functional as F

from cutegemm import lab
from cutegemm.lab.case import Setting, normal_source

TILE_M, TILE_K = 128, 64  # of the GEMM in steps 3 and 4: pixels, and channels of one tap
VECTOR = 8  # elements in 16 bytes


@dataclass(frozen=True)
class Operands(lab.Tensors):
    """In the order of `Problem` in convolution.cu."""

    SCRATCH = ("columns",)

    x: torch.Tensor  # (N, H, W, C)
    weight: torch.Tensor  # (K, R, S, C)
    columns: torch.Tensor | None  # (N P Q, R S C), in step 3
    out: torch.Tensor  # (N, P, Q, K)

    @property
    def extents(self) -> tuple[int, ...]:
        return (*self.x.shape, len(self.weight))


@dataclass(frozen=True)
class Conv(lab.BaseCase):
    """N images of H × W pixels and C channels, and K filters. A signal is an image of one row."""

    EXTENTS = ("N", "H", "W", "C", "K")

    n: int
    h: int
    w: int
    c: int
    k: int
    window: tuple[int, int] = (3, 3)  # R and S
    padding: tuple[int, int] = (1, 1)
    stride: int = 1
    step: int = 1  # the note fills this in from its flag
    settings: Mapping[str, Setting] = field(default_factory=dict)
    dtype: torch.dtype = field(default=torch.float16, init=False)
    tolerance: float = field(default=1e-3, init=False)

    def __post_init__(self) -> None:
        if min(self.shape) < 1:
            raise ValueError(f"every extent must be positive, unlike {self.title}")
        if not 1 <= self.stride <= 8:
            raise ValueError(f"TMA takes a stride from 1 to 8, not {self.stride}")
        if not all(0 <= p < r <= 128 for p, r in zip(self.padding, self.window, strict=True)):
            raise ValueError("the window must be larger than the padding, and at most 128")
        if min(self.out_size) < 1:
            raise ValueError(f"the window, {self.window}, is larger than the padded image")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.n, self.h, self.w, self.c, self.k

    def resized(self, *shape: int) -> "Conv":
        n, h, w, c, k = shape
        return replace(self, n=n, h=h, w=w, c=c, k=k)

    @property
    def out_size(self) -> tuple[int, ...]:
        """P and Q: the output's height and width."""
        sides = zip((self.h, self.w), self.padding, self.window, strict=True)
        return tuple((size + 2 * pad - window) // self.stride + 1 for size, pad, window in sides)

    @property
    def gemm_shape(self) -> tuple[int, int, int]:
        """M, N and K of the same work as a GEMM."""
        return self.n * math.prod(self.out_size), self.k, math.prod(self.window) * self.c

    @property
    def steps(self) -> range:
        """The steps that can run this shape."""
        return range(1, 3 if self.c % TILE_K or self.k % VECTOR else 5)

    @property
    def traits(self) -> list[str]:
        return ["fp16", "window {} × {}".format(*self.window), f"stride {self.stride}"]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.gemm_shape)

    @property
    def uses_tensor_cores(self) -> bool:
        return self.step >= 3

    @property
    def floor_bytes(self) -> int:
        """With one channel there is little arithmetic, so a copy is timed too."""
        return 2 * (self.n * self.h * self.w + self.gemm_shape[0] * self.k) if self.c == 1 else 0

    @property
    def launches(self) -> int:
        return 2 if self.step == 3 else 1

    @property
    def blocking(self) -> tuple[int, int, int]:
        """The rows of a tile in step 2, and the channels and filters that are taken at a time."""
        if self.uses_tensor_cores:
            return 1, VECTOR, VECTOR
        return 1 if self.h == 1 else 32, math.gcd(self.c, VECTOR), math.gcd(self.k, 2 * VECTOR)

    @property
    def constants(self) -> Mapping[str, Setting]:
        names = "window_h", "window_w", "pad_h", "pad_w", "stride", "tile_h", "depth", "filters"
        values = *self.window, *self.padding, self.stride, *self.blocking
        return dict(zip(names, values, strict=True))

    def placeholders(self, dynamic: bool) -> Mapping[str, lab.Placeholder | None]:
        def extent(value: int, multiple_of: int = 1) -> int | lab.Symbol:
            return lab.Symbol(multiple_of) if dynamic else value

        _, depth, filters = self.blocking
        n, c, k = extent(self.n), extent(self.c, depth), extent(self.k, filters)
        rows, _, width = self.gemm_shape
        columns = lab.Placeholder(self.dtype, (extent(rows), extent(width, VECTOR)))
        return {
            "x": lab.Placeholder(self.dtype, (n, extent(self.h), extent(self.w), c)),
            "weight": lab.Placeholder(self.dtype, (k, *self.window, c)),
            "columns": columns if self.step == 3 else None,
            "out": lab.Placeholder(self.dtype, (n, *map(extent, self.out_size), k)),
        }

    def operands(self, device: str) -> Operands:
        normal = partial(normal_source(device), self.dtype)
        rows, _, width = self.gemm_shape
        x = normal(self.n, self.h, self.w, self.c)
        weight = normal(self.k, *self.window, self.c, scale=width**-0.5)
        columns = x.new_full((rows, width), math.nan) if self.step == 3 else None
        return Operands(x, weight, columns, x.new_empty(self.n, *self.out_size, self.k))

    def by_torch(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """torch names the channels second, wherever they lie in memory. Nothing is copied."""
        out = F.conv2d(x.movedim(3, 1), weight.movedim(3, 1), None, self.stride, self.padding)
        return out.movedim(1, 3)

    def reference(self, x: Operands) -> torch.Tensor:
        """In float64, because a GPU's float32 convolution may use TF32."""
        return self.by_torch(x.x.double(), x.weight.double()).to(self.dtype)

    def peer(self, walk: Sequence[Operands]) -> lab.Peer:
        def cudnn(x: Operands) -> torch.Tensor:
            with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                return self.by_torch(x.x, x.weight)

        cudnn(walk[0])  # the first call tries cuDNN's kernels, which cannot be done in a graph
        return lab.Peer("cuDNN", [partial(cudnn, x) for x in walk])
