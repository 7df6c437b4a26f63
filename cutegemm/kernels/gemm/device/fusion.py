"""Applies the epilogue's terms to a fragment, and stores results one by one at any strides."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Numeric

from cutegemm.kernels.gemm.device.joined import Joined
from cutegemm.kernels.gemm.signature import Signature
from cutegemm.kernels.gemm.terms import CHAIN_LOADS
from cutegemm.kernels.parts import chains, pointwise
from cutegemm.kernels.parts.activations import activate
from cutegemm.kernels.parts.memory import aligned
from cutegemm.kernels.parts.scheduler import Work

RUN = 4  # adjacent outputs that a thread finishes after a split: 16 bytes of partial sums

Place = tuple[Int32, Int32]  # (m, n) in the output


class EpilogueArguments(NamedTuple):
    """Each tensor is (M, N, INNER_BATCH, OUTER_BATCH)."""

    scalars: tuple
    outs: tuple  # the result, then what the terms store
    loads: tuple
    partials: cute.Tensor | None  # what a reduction leaves


class _Fragments:
    """The `Fragments` of terms.py. A load is converted to float32 when a term asks for it."""

    def __init__(self, inputs: dict[str, Any], dtype: type[Numeric], partials: Any) -> None:
        self._inputs, self._dtype, self._partials = inputs, dtype, partials
        self.stored: list[cute.TensorSSA] = []

    def __getitem__(self, name: str) -> Any:
        found = self._inputs[name]
        return found.load().to(Float32) if isinstance(found, cute.Tensor) else found

    def __setitem__(self, name: str, x: cute.TensorSSA) -> None:
        self._inputs[name] = x

    def __contains__(self, name: str) -> bool:
        return name in self._inputs

    def activate(self, function: str, x: cute.TensorSSA) -> cute.TensorSSA:
        values = _in_registers(x)
        _map(lambda each: [activate(function, each, self._dtype.width == 16)], [values], [values])
        return values.load()

    def rsqrt(self, x: cute.TensorSSA) -> cute.TensorSSA:
        return cute.math.rsqrt(x, fastmath=True)

    def store(self, x: cute.TensorSSA) -> None:
        self.stored.append(x)

    def evaluate(self, chain: str, x: cute.TensorSSA) -> cute.TensorSSA:
        inputs = {"x": x, **{name: self[name] for name in (*CHAIN_LOADS, "up") if name in self}}
        outputs = [_in_registers(x) for _ in range(1 + chains.count_stores(chain))]
        call = functools.partial(pointwise.call, self._dtype)

        def of_one(*elements: Float32) -> list:
            return chains.evaluate(chain, dict(zip(inputs, elements, strict=True)), call)

        _map(of_one, [*map(_in_registers, inputs.values())], outputs)
        self.stored += (each.load() for each in outputs[1:])
        return outputs[0].load()

    def reduce(self, method: str, x: cute.TensorSSA) -> cute.TensorSSA:
        getattr(self._partials, method)(values := _in_registers(x))
        return values.load()


def _in_registers(x: cute.TensorSSA) -> cute.Tensor:
    values = cute.make_rmem_tensor(x.shape, Float32)
    values.store(x)
    return values


@dataclass(frozen=True)
class Fusion:
    signature: cutlass.Constexpr[Signature]
    arguments: EpilogueArguments

    def precompute(self, loads: Sequence[Any]) -> list[Any]:
        """Return the loads as `finish` needs them. A tile is not touched, and may be None."""
        inputs = self._inputs(loads)
        for term in self.signature.terms:
            term.precompute(_Fragments(inputs, self.arguments.outs[0].element_type, None))
        return [inputs[load.name] for load in self.signature.tensor_loads]

    def apply(self, acc: Sequence[cute.Tensor], loads: Sequence[cute.Tensor]) -> list[cute.Tensor]:
        return self.finish(acc, self.precompute(loads))

    def finish(
        self, acc: Sequence[cute.Tensor], loads: Sequence[Any], partials: Any = None
    ) -> list[cute.Tensor]:
        """Return a fragment of each output. All is float32 up to the one rounding at the end."""
        signature, inputs = self.signature, self._inputs((*loads, *acc[1:]))
        fragments = _Fragments(inputs, self.arguments.outs[0].element_type, partials)
        x = acc[0].load().to(Float32)
        for term in signature.terms:
            x = term.apply(x, fragments)
        rounded = []
        for out, exact in zip(self.arguments.outs, (x, *fragments.stored), strict=True):
            rounded.append(cute.make_rmem_tensor(acc[0].shape, out.element_type))
            rounded[-1].store(exact.to(out.element_type))
        return rounded

    def _inputs(self, loads: Sequence[Any]) -> dict[str, Any]:
        names = (*self.signature.scalars, *(x.name for x in self.signature.tensor_loads), "up")
        return dict(zip(names, (*self.arguments.scalars, *loads), strict=False))

    def gather(self, places: Sequence[Place], batch: tuple) -> list[cute.Tensor]:
        return [gather(tensor, places, batch) for tensor in self.arguments.loads]

    @cute.jit
    def scatter(self, values: list, places: list, work: Work) -> None:
        if self._inside(places[-1], work):  # the furthest, so the usual case needs no other test
            for i in cutlass.range_constexpr(len(places)):
                self._store(values, i, places[i], work)
        else:
            for i in cutlass.range_constexpr(len(places) - 1):
                if self._inside(places[i], work):
                    self._store(values, i, places[i], work)

    def run(self, m: Int32, n: Int32) -> list[Place]:
        return [(m, n + i) if self.signature.out_major == "n" else (m + i, n) for i in range(RUN)]

    @cute.jit
    def store_run(self, values: list, run: list, work: Work) -> None:
        # Along the mode that offsets cut, a run may start anywhere.
        signature = self.signature
        in_vectors = signature.out_aligned and signature.out_major != signature.groups
        if in_vectors and self._inside(run[-1], work):
            self._store_vectors(values, run[0], work)
        else:
            self.scatter(values, run, work)

    def _store(self, values: list, index: int, place: Place, work: Work) -> None:
        for mOut, fragment in zip(self.arguments.outs, values, strict=True):
            mOut[(*place, *work.batch)] = fragment[index]

    def _store_vectors(self, values: list, place: Place, work: Work) -> None:
        for mOut, fragment in zip(self.arguments.outs, values, strict=True):
            start = mOut.iterator + cute.crd2idx((*place, *work.batch), mOut.layout)
            width = RUN * fragment.element_type.width // 8
            cute.autovec_copy(fragment, cute.make_tensor(aligned(start, width), RUN))

    def _inside(self, place: Place, work: Work) -> cutlass.Boolean:
        return (place[0] < work.bottom) & (place[1] < work.right)


@cute.jit
def _map(function: cutlass.Constexpr, inputs: list, outputs: list) -> None:
    for i in cutlass.range(cute.size(inputs[0]), unroll_full=True):  # traced once, then unrolled
        _map_one(function, inputs, outputs, i)


def _map_one(function: Callable[..., list], inputs: list, outputs: list, i: Int32) -> None:
    for output, value in zip(outputs, function(*(x[i] for x in inputs)), strict=True):
        output[i] = Float32(value)


def gather(tensor: cute.Tensor | Joined, places: Sequence[Place], batch: tuple) -> cute.Tensor:
    """Read some places. One past an edge reads the last row or column, and is never stored."""
    if isinstance(tensor, Joined):
        tensor = tensor.around(batch[0])
    rows, columns = tensor.shape[:2]
    values = cute.make_rmem_tensor(len(places), tensor.element_type)
    for i, (m, n) in enumerate(places):
        values[i] = tensor[(cutlass.min(m, rows - 1), cutlass.min(n, columns - 1), *batch)]
    return values
