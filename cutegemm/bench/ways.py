"""What a contender offers: ways to compute a case."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cutegemm.bench.case import Case
from cutegemm.bench.operands import Operands

Way = Callable[[Operands], Any]
"""It allocates and returns its output (or values and scales), and spares the operands."""

Contender = Callable[[Case], dict[str, Way]]
"""A library's ways to compute a case, by name. Empty, if the case is not for it."""


@dataclass(frozen=True)
class Repacking:
    """A way that wants its operands in another form. A model would keep them so: it is free."""

    repack: Callable[[Operands], Operands]
    run: Way

    def __call__(self, operands: Operands) -> Any:
        return self.run(self.repack(operands))


def bind(way: Way, operands: Operands) -> Callable[[], Any]:
    """The call to time."""
    if isinstance(way, Repacking):
        return functools.partial(way.run, way.repack(operands))
    return functools.partial(way, operands)
