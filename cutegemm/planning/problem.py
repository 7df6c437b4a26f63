"""A product as the kernel sees it: `out[m, n] = sum(a[m, k] * b[n, k])`, over two batch modes."""

import functools
from typing import NamedTuple

from cutegemm.planning.spec import ITEM_BYTES, DType, Signature

TMA_ALIGNMENT = 16  # bytes, of the address and of every stride but the major mode's
TMA_MAX_STRIDE = 2**40

Strides = tuple[int, int, int, int]  # rows, columns and the batch modes; 0 where the extent is 1


class Operand(NamedTuple):
    dtype: DType
    strides: Strides
    address_aligned: bool = True

    def transposed(self) -> "Operand":
        rows, columns, inner, outer = self.strides
        return Operand(self.dtype, (columns, rows, inner, outer), self.address_aligned)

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

    def orientation(self, rows: int, columns: int) -> tuple[int, bool]:
        """The mode along which to read or write, and whether TMA can."""
        for mode, extent in ((1, columns), (0, rows)):
            if self.is_major(mode, extent):
                return mode, True
        return int(not 0 < self.strides[0] < self.strides[1]), False


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    batch: tuple[int, int]
    a: Operand
    b: Operand
    out: Operand
    c: Operand | None = None
    bias: Operand | None = None
    activated: bool = False

    def swapped(self) -> "Problem":
        """The same product computed as its transpose, in which b takes WGMMA's 64 rows."""
        m, n, k, batch, a, b, out, c, bias, activated = self
        c, bias = c and c.transposed(), bias and bias.transposed()
        return Problem(n, m, k, batch, b, a, out.transposed(), c, bias, activated)

    @functools.lru_cache(8)  # noqa: B019, the planner and the plan each ask for it
    def signature(self) -> Signature:
        a_major, a_aligned = self.a.orientation(self.m, self.k)
        b_major, b_aligned = self.b.orientation(self.n, self.k)
        rows, columns = self.out.strides[:2]
        # Writes run along the mode with the shorter stride; failing that, along the longer mode.
        major = 0 if (max(rows, 1), -self.m) < (max(columns, 1), -self.n) else 1
        extent = (self.m, self.n)[major]
        # TMA would fill the rest of a row's last 16 bytes, which may be another tensor's.
        ends_evenly = extent * ITEM_BYTES[self.out.dtype] % TMA_ALIGNMENT == 0
        c, bias = self.c, self.bias
        return Signature(
            dtype=self.a.dtype,
            out_dtype=self.out.dtype,
            a_major="k" if a_major else "m",
            b_major="k" if b_major else "n",
            a_aligned=a_aligned,
            b_aligned=b_aligned,
            out_major="n" if major else "m",
            out_aligned=ends_evenly and self.out.is_major(major, extent),
            c_dtype=c.dtype if c else None,
            c_like_out=c is not None and c.dtype == self.out.dtype and c.is_major(major, extent),
            bias_dtype=bias.dtype if bias else None,
            bias_along_n=bias is not None and bias.strides[0] == 0,
            activated=self.activated,
        )
