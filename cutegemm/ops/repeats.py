"""Remembers what was checked and planned for a call, so that repeating it costs one lookup.

A call is a repeat if its settings are equal and its tensors pass Dynamo's guard, which compares
their types, dispatch keys, dtypes, devices, shapes, strides and `requires_grad` in C++.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from cutegemm import torch_private
from cutegemm.ops.operator import Launch, Operator, Output

MAX_REMEMBERED = 16384  # calls of an operator; forgetting one costs its planning, but no compiling
MAX_ALIKE = 64  # calls that the key does not tell apart, and whose guards are tried in turn


class Known(NamedTuple):
    """A call that has passed its checks."""

    matches: Callable[..., bool]  # given another call's tensors
    requires_grad: bool
    positions: list[int]  # of the arguments that are tensors
    outputs: list[Output]
    gpu: int | None  # None if the reference computes it
    setting: Callable[[], Any] | None
    launchers: dict[Any, Launch]  # for each CUDA context, setting and alignment of the tensors

    @staticmethod
    def of(
        arguments: tuple, tensors: list, outputs: list[Output], gpu: int | None, setting: Any
    ) -> "Known":
        matches = torch_private.guard_on(_distinct(tensors))
        positions = [i for i, x in enumerate(arguments) if isinstance(x, Tensor)]
        requires_grad = any(x.requires_grad for x in tensors)
        return Known(matches, requires_grad, positions, outputs, gpu, setting, {})


class Repeats:
    def __init__(self, declaration: type[Operator]) -> None:
        kinds = [field.type for field in declaration.parameters()]
        tensors = [i for i, kind in enumerate(kinds) if kind in (Tensor, Tensor | None)]
        self._tensors, self._scalars = tensors, [i for i, x in enumerate(kinds) if x is float]
        settings: Any = set(range(len(kinds))) - {*tensors, *self._scalars}
        self._settings = operator.itemgetter(*settings or [slice(0)])
        self._second = [i for i in tensors if kinds[i] is Tensor][:2][-1]  # never None
        self._known: dict[tuple, list[Known]] = {}

    def clear(self) -> None:
        self._known.clear()

    def find(self, arguments: tuple, out: Any, saves: bool) -> tuple[Known | None, tuple, list]:
        """Return what is known of a call, its key and its tensors. Arguments may be anything."""
        # `present` has a bit for each tensor that is given, and for each scalar that is not 0.
        present, tensors = 1, []
        for i in self._tensors:
            present += present
            if (x := arguments[i]) is not None:
                tensors.append(x)
                present += 1
        for i in self._scalars:
            present += present + (arguments[i] != 0)
        if out is not None:
            tensors.append(out)
        try:
            shapes = arguments[0].shape, arguments[self._second].shape
            key = shapes, present, self._settings(arguments), saves, out is None
            alike = self._known.get(key, ())
        except (AttributeError, RuntimeError, TypeError):  # the checks will say what is wrong
            return None, (), tensors
        for known in alike:
            if known.matches(*tensors):
                return known, key, tensors
        if alike and len({*map(id, tensors)}) < len(tensors):
            return next((x for x in alike if x.matches(*_distinct(tensors))), None), key, tensors
        return None, key, tensors

    def add(self, key: tuple, known: Known) -> None:
        if len(self._known) >= MAX_REMEMBERED:
            self.clear()
        self._known[key] = [known, *self._known.get(key, ())][:MAX_ALIKE]


def _distinct(tensors: list[Any]) -> list[Any]:
    """Replace a tensor that is passed again, as in `gemm(x, x)`, by an alias. Guards need that."""
    distinct: dict[int, Any] = {}
    for x in tensors:
        x = x.data if id(x) in distinct and isinstance(x, Tensor) else x
        distinct[id(x)] = x
    return [*distinct.values()]
