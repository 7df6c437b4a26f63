"""Several tensors that stand for one, as the weights of Q, K and V do: see `Problem.joins`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.kernels.parts.pipeline import Pipeline
from cutegemm.kernels.parts.scheduler import Work


class Joined(NamedTuple):
    parts: tuple  # tensors that are laid out alike, or their tensor maps
    starts: tuple  # where each but the first begins along the inner batch mode

    @property
    def element_type(self) -> Any:
        return self.parts[0].element_type

    def around(self, index: Int32) -> cute.Tensor:
        """Return a tensor that is right at this index of the inner batch mode."""
        first = self.parts[0]
        address = first.iterator.toint()
        for part, start in zip(self.parts[1:], self.starts, strict=True):
            shifted = (part.iterator - start * part.stride[2]).toint()
            address = Int64(cutlass.select_(index >= start, shifted, address))
        pointer = cute.make_ptr(first.element_type, address, cutlass.AddressSpace.gmem)
        return cute.make_tensor(pointer, first.layout)


@dataclass(frozen=True)
class JoinedLoader:
    """A producer with the methods of `Loader`, which hands each tile to its own weight's."""

    spec: KernelSpec
    pipeline: Pipeline
    loaders: tuple
    starts: tuple

    def prefetch(self, work: Work, steps: tuple) -> None:
        self._forward("prefetch", work, steps)

    def load(self, work: Work, position: Uint32) -> None:
        self._forward("load", work, position)

    @cute.jit
    def _forward(self, method: cutlass.Constexpr[str], work: Work, argument: Any) -> None:
        index, starts = work.batch[0], (0, *self.starts)
        owner = sum(Int32(index >= start) for start in self.starts)
        for i in cutlass.range_constexpr(len(starts)):
            if owner == i:
                own = work._replace(batch=(index - starts[i], work.batch[1]))
                getattr(self.loaders[i], method)(own, argument)
