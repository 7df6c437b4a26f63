"""A product as the kernel sees it: `out[m, n] = sum(a[m, k] * b[n, k])`, over two batch modes."""

from typing import NamedTuple

from cutegemm.kernels.gemm.image import Image
from cutegemm.kernels.gemm.packing import Packing
from cutegemm.kernels.gemm.signature import BlockScaling, Groups, Load, Signature, swapped_groups
from cutegemm.kernels.gemm.terms import Extent, Term
from cutegemm.kernels.parts.hardware import ITEM_BYTES, TMA_ALIGNMENT, DType

TMA_MAX_STRIDE = 2**40

Strides = tuple[int, int, int, int]  # rows, columns and the batch modes; 0 where the extent is 1
Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a tensor's shape and strides


class Operand(NamedTuple):
    """One of a problem's tensors."""

    name: str  # of the argument that holds it
    dtype: DType
    strides: Strides
    address_aligned: bool = True
    outer_strides: tuple[int, ...] = ()  # along `Problem.outer`
    copy: Layout | None = None  # if TMA cannot address the argument, and this is a padded copy

    def transposed(self) -> "Operand":
        rows, columns, inner, outer = self.strides
        return self._replace(strides=(columns, rows, inner, outer))

    def is_major(self, mode: int, extent: int) -> bool:
        """Whether TMA can address the operand with `mode` as the contiguous one."""
        strides = self.strides
        others = (strides[1 - mode] | strides[2] | strides[3]) * ITEM_BYTES[self.dtype]
        return (
            self.address_aligned
            and (strides[mode] == 1 or extent == 1)
            and others % TMA_ALIGNMENT == 0
            and others < TMA_MAX_STRIDE
        )

    def orientation(self, rows: int, columns: int, preferred: int = 1) -> tuple[int, bool]:
        """Return the mode along which to read or write, and whether TMA can."""
        for mode in (preferred, 1 - preferred):
            if self.is_major(mode, columns if mode else rows):
                return mode, True
        return int(not 0 < self.strides[0] < self.strides[1]), False

    def extent(self, declared: Extent) -> Extent:
        """Return the extent of a term's load. A row may be given as a column, or as a tile."""
        constant: dict[Extent, bool] = {"row": not self.strides[0], "column": not self.strides[1]}
        if constant.get(declared, True):
            return declared
        return next((extent for extent, holds in constant.items() if holds), "tile")


class Problem(NamedTuple):
    """With groups, the inner batch mode counts them, and the grouped mode's extent is their sum."""

    m: int
    n: int
    k: int
    batch: tuple[int, int]
    a: Operand
    b: Operand
    out: Operand
    terms: tuple[Term, ...] = ()
    loads: tuple[Operand, ...] = ()  # the terms' tensors, each (M, N)
    scalars: tuple[str, ...] = ()  # the names of the terms' numbers
    block_scaling: tuple[BlockScaling, BlockScaling] | None = None
    block_scales: tuple[Operand, ...] = ()  # a's and b's: (rows or blocks of them, blocks of K)
    promotes: bool = False
    groups: Groups | None = None
    outer: tuple[int, ...] = ()  # batch dimensions past the kernel's two: a launch for each index
    gated: bool = False
    padded: bool = False  # whether the output's rows end in padding that may be overwritten
    # A joined product's b and bias are each several tensors, laid out alike. The inner batch mode
    # runs through the first and then the others, which begin at these indices of it.
    joins: tuple[int, ...] = ()
    packing: Packing | None = None  # of b and `up`, whose strides are then those of their values
    # The operand named "a" may be this image's im2col matrix. If that is K-major, K runs through
    # the taps, as do b's batch modes. If not, K runs through the pixels, and the batch is the taps.
    image: Image | None = None

    def swapped(self) -> "Problem":
        """Return the same product computed as its transpose, in which b takes wgmma's 64 rows."""
        return self._replace(
            m=self.n,
            n=self.m,
            a=self.b,
            b=self.a,
            out=self.out.transposed(),
            loads=tuple(load.transposed() for load in self.loads),
            block_scaling=self.block_scaling and self.block_scaling[::-1],
            block_scales=self.block_scales[::-1],
            groups=swapped_groups(self.groups),
        )

    def needed_major(self, operand: int) -> int | None:
        """Return the mode that has to be contiguous in a (0) or in b (1), if it matters.

        wgmma transposes only 16-bit elements, and a box starts anywhere only along a minor mode.
        """
        if self.groups == "k":
            return 0
        return 1 if ITEM_BYTES[self.a.dtype] != 2 or self.groups == "mn"[operand] else None

    def signature(self) -> Signature:
        m, n, k, _, a, b, out = self[:7]
        preferred = int(self.groups != "k")
        a_major, a_aligned = a.orientation(m, k, preferred)
        b_major, b_aligned = b.orientation(n, k, preferred)
        rows, columns = out.strides[:2]
        # Writes run along the mode with the shorter stride; failing that, along the longer mode.
        major = 0 if (rows or 1, -m) < (columns or 1, -n) else 1
        length = n if major else m
        # TMA would fill the rest of a row's last 16 bytes, which may be another tensor's.
        ends_evenly = self.padded or length * ITEM_BYTES[out.dtype] % TMA_ALIGNMENT == 0

        declared = {name: extent for term in self.terms for name, extent in term.loads.items()}
        loads = []
        for load in self.loads:
            extent = load.extent(declared[load.name])
            like_out = extent == "tile" and load.dtype == out.dtype and load.is_major(major, length)
            loads.append(Load(load.name, extent, load.dtype, like_out))
        return Signature(
            dtype=a.dtype,
            out_dtype=out.dtype,
            a_major="k" if a_major else "m",
            b_major="k" if b_major else "n",
            a_aligned=a_aligned,
            b_aligned=b_aligned,
            out_major="n" if major else "m",
            out_aligned=ends_evenly and out.is_major(major, length),
            b_dtype=None if b.dtype == a.dtype else b.dtype,
            block_scaling=self.block_scaling,
            promotes=self.promotes,
            groups=self.groups,
            terms=self.terms,
            loads=(*loads, *(Load(name, "scalar") for name in self.scalars)),
            gated=self.gated,
            packing=self.packing,
            joined=int(b.name == "b") if self.joins else None,
            im2col=int(b.name == "a") if self.image else None,
        )
