"""The epilogue's arithmetic, and its plain way to memory: element by element, at any strides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cutegemm.kernels.activations import Activation
from cutegemm.planning.spec import Signature

RUN = 4  # adjacent outputs that a thread finishes after a split: 16 bytes of float32 sums

Place = tuple[Int32, Int32]  # (m, n) in the output


class Terms(NamedTuple):
    """The run-time terms of `out = activation(alpha * sums + beta * c + bias)`."""

    alpha: Float32
    beta: Float32
    out: cute.Tensor  # (M, N, INNER_BATCH, OUTER_BATCH), as are the others
    c: cute.Tensor | None
    bias: cute.Tensor | None


@dataclass(frozen=True)
class Fusion:
    signature: Signature
    activation: Activation | None
    terms: Terms

    def apply(
        self, sums: cute.Tensor, c: cute.Tensor | None, bias: cute.Tensor | None
    ) -> cute.Tensor:
        """A fragment of the output. All is float32 up to the one rounding at the end."""
        linear = sums.load() * self.terms.alpha
        if bias is not None:
            linear += bias.load().to(Float32)
        if c is not None:
            linear += c.load().to(Float32) * self.terms.beta
        values = cute.make_rmem_tensor(sums.shape, Float32)
        values.store(linear)
        if self.activation is not None:
            _activate(self.activation, values)
        rounded = cute.make_rmem_tensor(sums.shape, self.terms.out.element_type)
        rounded.store(values.load().to(rounded.element_type))
        return rounded

    def gather(self, places: Sequence[Place], batch: tuple) -> list[cute.Tensor | None]:
        """Fragments of c and of the bias."""
        return [
            None if tensor is None else gather(tensor, places, batch)
            for tensor in (self.terms.c, self.terms.bias)
        ]

    @cute.jit
    def scatter(self, values: cute.Tensor, places: list, batch: tuple) -> None:
        mOut = self.terms.out[(None, None, *batch)]
        if self._inside(places[-1]):  # the furthest place, so the usual case needs no other test
            for i in cutlass.range_constexpr(len(places)):
                mOut[places[i]] = values[i]
        else:
            for i in cutlass.range_constexpr(len(places) - 1):
                if self._inside(places[i]):
                    mOut[places[i]] = values[i]

    def run(self, m: Int32, n: Int32) -> list[Place]:
        return [(m, n + i) if self.signature.out_major == "n" else (m + i, n) for i in range(RUN)]

    @cute.jit
    def store_run(self, values: cute.Tensor, run: list, batch: tuple) -> None:
        mOut = self.terms.out[(None, None, *batch)]
        if self.signature.out_aligned and self._inside(run[-1]):
            start = mOut.iterator + cute.crd2idx(run[0], mOut.layout)
            width = RUN * values.element_type.width // 8
            cute.autovec_copy(values, cute.make_tensor(aligned(start, width), RUN))
        else:
            self.scatter(values, run, batch)

    def _inside(self, place: Place) -> cutlass.Boolean:
        rows, columns = self.terms.out.shape[:2]
        return (place[0] < rows) & (place[1] < columns)


@cute.jit
def _activate(activation: Activation, values: cute.Tensor) -> None:
    for i in cutlass.range(cute.size(values), unroll_full=True):  # traced once, then unrolled
        values[i] = Float32(activation(values[i]))


def gather(tensor: cute.Tensor, places: Sequence[Place], batch: tuple) -> cute.Tensor:
    """A place past an edge reads the last row or column instead. Its result is never stored."""
    rows, columns = tensor.shape[:2]
    values = cute.make_rmem_tensor(len(places), tensor.element_type)
    for i, (m, n) in enumerate(places):
        values[i] = tensor[(cutlass.min(m, rows - 1), cutlass.min(n, columns - 1), *batch)]
    return values


def aligned(pointer: cute.Pointer, width: int) -> cute.Pointer:
    """The same address, with the promise that allows a vector access of `width` bytes."""
    return cute.make_ptr(pointer.dtype, pointer.toint(), pointer.memspace, assumed_align=width)
