"""A product as the kernel sees it: `out[m, n] = sum(a[m, k] * b[n, k])`, over two batch modes."""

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
        rows, columns, *batch = self.strides
        return self._replace(strides=(columns, rows, *batch))

    def is_major(self, mode: int, extent: int) -> bool:
        """Whether TMA can address the operand with `mode` as the contiguous one."""
        steps = [stride * ITEM_BYTES[self.dtype] for stride in self.strides]
        del steps[mode]
        return (
            self.address_aligned
            and (self.strides[mode] == 1 or extent == 1)
            and all(step % TMA_ALIGNMENT == 0 and step < TMA_MAX_STRIDE for step in steps)
        )

    def addressable(self, rows: int, columns: int) -> bool:
        return self.is_major(1, columns) or self.is_major(0, rows)


class Problem(NamedTuple):
    """`a` and `b` are addressable by TMA; the others may have any strides."""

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
        return self._replace(
            m=self.n,
            n=self.m,
            a=self.b,
            b=self.a,
            out=self.out.transposed(),
            c=self.c and self.c.transposed(),
            bias=self.bias and self.bias.transposed(),
        )

    def signature(self) -> Signature:
        rows, columns = self.out.strides[:2]
        # Writes run along the mode with the shorter stride. A lone element counts as adjacent.
        major = 0 if max(rows, 1) < max(columns, 1) else 1
        extent = (self.m, self.n)[major]
        c, bias = self.c, self.bias
        return Signature(
            dtype=self.a.dtype,
            out_dtype=self.out.dtype,
            a_major="k" if self.a.is_major(1, self.k) else "m",
            b_major="k" if self.b.is_major(1, self.k) else "n",
            out_major="n" if major else "m",
            out_aligned=self.out.is_major(major, extent),
            c_dtype=c.dtype if c else None,
            c_like_out=c is not None and c.dtype == self.out.dtype and c.is_major(major, extent),
            bias_dtype=bias.dtype if bias else None,
            bias_along_n=bias is not None and bias.strides[0] == 0,
            activated=self.activated,
        )
