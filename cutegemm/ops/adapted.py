"""Products with a low-rank adapter: `a @ b + a2 @ b2`, as a few more steps of K in one kernel.

Each is an operator with the tail's operands added. Only the backend calls them, on its joint graph,
so they need no gradient.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from cutegemm.kernels.gemm.lowering import with_tail
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.ops.chained_gemm import ChainedGemm
from cutegemm.ops.define import define
from cutegemm.ops.gated_linear import GatedLinear
from cutegemm.ops.gemm import Gemm
from cutegemm.ops.operator import refuse_gradient
from cutegemm.ops.splits import Split

TAILS = "a2", "b2", "up2"


class Adapted:
    """Goes before an operator among a class's bases. Its operands are that one's first fields."""

    __slots__ = ()
    plain: ClassVar[Any]
    has_out = False

    def _pairs(self: Any) -> list[tuple[str, Tensor, Tensor, int]]:
        """List each operand's field, it, its tail, and the dimension that is K."""
        names = [field.name for field in self.parameters()][: 2 if self.plain is Gemm else 3]
        depths = 1, *[int(self.transposed)] * 2
        found = zip(
            names,
            (getattr(self, x) for x in names),
            (getattr(self, x) for x in TAILS),
            depths,
            strict=False,
        )
        return [each for each in found if each[1] is not None]

    def _as_plain(self: Any, **changes: Tensor) -> Any:
        call = self.plain(*self.arguments()[: -len(TAILS)], saves=self.saves)
        return dataclasses.replace(call, **changes)

    def check(self: Any) -> None:
        self._as_plain().check()
        for name, head, tail, depth in self._pairs():
            if tail is None or (tail.dim(), head.dim(), head.itemsize) != (2, 2, 2):
                raise ValueError(f"{name} and its tail have to be matrices of 16 bits")
            fits = tail.shape[1 - depth] == head.shape[1 - depth] and head.shape[depth] > 0
            if not (
                fits and tail.dtype == head.dtype and tail.shape[depth] == self.a2.shape[1] > 0
            ):
                raise ValueError(f"{name}'s tail does not continue it along K, as a2 does")

    def reference(self) -> list[Tensor]:
        joined = {name: torch.cat(pair, depth) for name, *pair, depth in self._pairs()}
        return self._as_plain(**joined).reference()

    def problems(self: Any, out: Tensor) -> list[Problem]:
        tails = [tail if depth else tail.T for _, _, tail, depth in self._pairs()]
        return [with_tail(self._as_plain().problems(out)[0], *tails)]

    def flops(self: Any) -> int:
        return self._as_plain().flops() + sum(
            2 * self.a2.shape[0] * tail.numel() for _, _, tail, _ in self._pairs()[1:]
        )

    def splits(self: Any) -> Iterator[Split]:
        """A tail is cut as its operand is, along any dimension but K."""
        for split in self._as_plain().splits():
            tails = zip(TAILS, (name for name, *_ in self._pairs()), strict=False)
            if isinstance(split.result, int):
                cuts = {tail: split.cuts[name] for tail, name in tails if name in split.cuts}
                yield split._replace(cuts={**split.cuts, **cuts})

    def needs_saved_outputs(self) -> bool:
        refuse_gradient("a product with a tail", "add the adapter's product in torch")


def _adapt(plain: Any) -> Any:
    fields: list = [(name, Tensor | None, None) for name in TAILS]
    members = {"plain": plain, "name": f"adapted_{plain.name}", "__module__": __name__}
    bases = Adapted, plain
    return dataclasses.make_dataclass(
        f"Adapted{plain.__name__}", fields, bases=bases, namespace=members
    )


ADAPTED = {plain.name: define(_adapt(plain)) for plain in (Gemm, GatedLinear, ChainedGemm)}
