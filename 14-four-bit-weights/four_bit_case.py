"""A layer with 4-bit weights as a note's operator: how they are made, stored and checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from cutegemm import lab
from cutegemm.lab.case import Setting, normal_source
from cutegemm.lab.layout import Layout

ROWS, GROUP = 64, 128  # a slab of W has one wgmma's rows, and one group of each
CODE_WORDS = ROWS * GROUP // 8  # a slab's 32-bit words of codes. Its scales follow them.
SLAB_WORDS = CODE_WORDS + ROWS // 2
ZERO = 8  # the code of the weight 0

# Where a slab keeps a code: (row, column) -> nibble. In the last two a row is (QUAD, HALF, WARP),
# and a column is (TWO, LANE, EIGHT, SLICE, VECTOR).
ORDERS = {
    "rows": Layout.parse("(64,128):(128,1)"),
    "threads": Layout.parse("((8,2,4),(2,4,2,4,2)):((128,2,1024),(1,32,4,8,4096))"),
    "pairs": Layout.parse("((8,2,4),(2,4,2,4,2)):((128,1,1024),(4,32,2,8,4096))"),
}
# Where it keeps a scale: row -> half of a word. A thread's two rows share a word.
SCALE_ORDER = Layout.parse("(8,2,4):(2,1,16)")


def quantise(w: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes (N, K) and scales (N, K / GROUP) that put each group's largest weight at ±7."""
    groups = w.float().unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(2) / 7).clamp_min(torch.finfo().tiny).bfloat16()
    codes = (groups / scales[..., None]).round() + ZERO
    return codes.flatten(1).to(torch.uint8), scales


def dequantise(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The bf16 weights that the kernels multiply by. Each is rounded once."""
    return ((codes.bfloat16() - ZERO).unflatten(1, (-1, GROUP)) * scales[..., None]).flatten(1)


def _places(order: str, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The place of each code of a slab, row after row, and that of each scale."""
    rows = np.arange(ROWS)
    nibbles = ORDERS[order](rows[:, None], np.arange(GROUP)).ravel()
    return torch.tensor(nibbles, device=device), torch.tensor(SCALE_ORDER(rows), device=device)


def pack(codes: torch.Tensor, scales: torch.Tensor, order: str) -> torch.Tensor:
    """The slabs, as int32 of (BAND, GROUP, SLAB_WORDS). N is padded to an even number of bands."""
    nibbles, halves = _places(order, codes.device)
    codes, scales = (F.pad(t, (0, 0, 0, -len(t) % (2 * ROWS))) for t in (codes, scales))
    codes = codes.view(len(codes) // ROWS, ROWS, -1, GROUP).transpose(1, 2).flatten(2)
    codes = codes[..., nibbles.argsort()]
    scales = scales.unflatten(0, (-1, ROWS)).mT[..., halves.argsort()].contiguous()
    parts = codes[..., ::2] | codes[..., 1::2] << 4, scales.view(torch.uint8)
    return torch.cat(parts, 2).view(torch.int32)


def unpack(slabs: torch.Tensor, order: str, n: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and scales of the first n rows, as `pack` was given them."""
    nibbles, halves = _places(order, slabs.device)
    pairs = slabs[..., :CODE_WORDS].view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], 3).flatten(2)[..., nibbles]
    codes = codes.unflatten(2, (ROWS, GROUP)).transpose(1, 2).flatten(2).flatten(0, 1)
    scales = slabs[..., CODE_WORDS:].view(torch.bfloat16)[..., halves].mT.flatten(0, 1)
    return codes[:n], scales[:n]


@dataclass(frozen=True)
class Operands(lab.Tensors):
    """In the order of `Problem` in four_bit_weights.cu."""

    x: torch.Tensor  # (M, K)
    w: torch.Tensor  # the slabs, or in step 1 bf16 of (N, K)
    out: torch.Tensor  # (M, N)

    @property
    def extents(self) -> tuple[int, ...]:
        return (*self.out.shape, self.x.shape[1])


@dataclass(frozen=True)
class Layer(lab.BaseCase):
    """`x @ w.T` in bf16, where w is `(code - 8) * scale` with a scale for each 128 of a row."""

    EXTENTS = ("M", "N", "K")

    m: int
    n: int
    k: int
    order: str | None = None  # a key of ORDERS, or None for the same weights in bf16
    settings: Mapping[str, Setting] = field(default_factory=dict)
    dtype: torch.dtype = field(default=torch.bfloat16, init=False)
    tolerance: float = 1e-3

    def __post_init__(self) -> None:
        if min(self.shape) < 1:
            raise ValueError(f"every extent must be positive, unlike {self.title}")
        if self.k % GROUP:
            raise ValueError(f"K must be a multiple of the group, {GROUP}, not {self.k}")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.m, self.n, self.k

    def resized(self, *shape: int) -> "Layer":
        m, n, k = shape
        return replace(self, m=m, n=n, k=k)

    @property
    def traits(self) -> list[str]:
        return [f"bf16 × int4 by {self.order}" if self.order else "bf16 × bf16"]

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def weight_bytes(self) -> int:
        return self.n * self.k // GROUP * (4 * SLAB_WORDS // ROWS if self.order else 2 * GROUP)

    @property
    def floor_bytes(self) -> int:
        return self.weight_bytes + 2 * self.m * (self.k + self.n)

    @property
    def most_elements(self) -> int:
        return max(self.m * self.k, self.n * self.k, self.m * self.n)

    @property
    def constants(self) -> Mapping[str, Setting]:
        return {}

    def placeholders(self, dynamic: bool) -> Mapping[str, lab.Placeholder | None]:
        """Every extent is left open, so one build serves all shapes."""
        m, n, k = lab.Symbol(), lab.Symbol(), lab.Symbol(GROUP)
        slabs = lab.Placeholder(torch.int32, (lab.Symbol(), lab.Symbol(), SLAB_WORDS))
        return {
            "x": lab.Placeholder(self.dtype, (m, k)),
            "w": slabs if self.order else lab.Placeholder(self.dtype, (n, k)),
            "out": lab.Placeholder(self.dtype, (m, n)),
        }

    def operands(self, device: str) -> Operands:
        normal = normal_source(device)
        x = normal(self.dtype, self.m, self.k)
        codes, scales = quantise(normal(self.dtype, self.n, self.k, scale=self.k**-0.5))
        w = pack(codes, scales, self.order) if self.order else dequantise(codes, scales)
        return Operands(x, w, x.new_empty(self.m, self.n))

    def weights(self, x: Operands) -> torch.Tensor:
        """W in bf16, however it is stored."""
        return dequantise(*unpack(x.w, self.order, self.n)) if self.order else x.w

    def reference(self, x: Operands) -> torch.Tensor:
        """A float32 product with the weights that the codes stand for, rounded once."""
        return (x.x.float() @ self.weights(x).float().T).to(self.dtype)

    def peer(self, walk: Sequence[Operands]) -> lab.Peer:
        calls = [partial(torch.mm, x.x, self.weights(x).T, out=x.out) for x in walk]
        return lab.Peer("cuBLAS in bf16", [*calls])
