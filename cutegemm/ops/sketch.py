"""A call whose sizes may be symbols, and every kernel that it can need.

Where the symbols have few values, each is planned. Otherwise probes find the kinds of call that the
sizes can make, which differ in alignment and in which sizes are 1, and a kind gets all the kernels
among which its planner chooses.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor

from cutegemm import torch_private
from cutegemm.kernels.parts.hardware import TMA_ALIGNMENT
from cutegemm.ops.operator import Operator
from cutegemm.ops.rehearsal import rehearse
from cutegemm.runtime.compiler import Spec
from cutegemm.runtime.device import Device

ANY_SIZE = range(1, 2**31)
MOST_PLANNED = 512  # calls of one sketch. Planning more would take as long as compiling a kernel.
# Either side of each size at which a planner that has no cost model may take another kernel.
LADDER = sorted({(x << k) + step for k in range(4, 18) for x in (2, 3) for step in (0, 1)})


class Layout(NamedTuple):
    """A tensor, with ints or sympy's expressions for its sizes."""

    dtype: torch.dtype
    sizes: tuple  # its shape, its strides, and its offset

    @staticmethod
    def of(x: Tensor) -> "Layout":
        sizes = *x.shape, *x.stride(), x.storage_offset()
        return Layout(x.dtype, tuple(n.node.expr if isinstance(n, SymInt) else n for n in sizes))

    def on_meta(self) -> Tensor:
        rank = len(self.sizes) // 2
        shape, strides, offset = self.sizes[:rank], self.sizes[rank:-1], self.sizes[-1]
        last = sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
        storage = torch.empty(offset + last + 1, dtype=self.dtype, device="meta")
        return storage.as_strided(shape, strides, offset)


class Sketch(NamedTuple):
    declaration: type[Operator]
    fields: tuple  # the call's arguments and its `out`, with a Layout for each tensor
    saves: bool
    ranges: tuple[tuple[Any, range], ...] = ()  # the values that each symbol may have

    @staticmethod
    def of(call: Operator, known: Mapping[Any, range] | None = None) -> "Sketch":
        """A symbol has the range that torch has found for it, unless `known` has one."""
        ranges = {}
        for _, x in call.tensors():
            for size in (*x.shape, *x.stride(), x.storage_offset()):
                for symbol in size.node.expr.free_symbols if isinstance(size, SymInt) else ():
                    bounds = size.node.shape_env.var_to_range[symbol]
                    low, high = max(bounds.lower, 0), min(bounds.upper, ANY_SIZE[-1])
                    ranges[symbol] = (known or {}).get(symbol, range(int(low), int(high) + 1))
        fields = (Layout.of(x) if torch.is_tensor(x) else x for x in (*call.arguments(), call.out))
        by_name = sorted(ranges.items(), key=lambda item: item[0].name)
        return Sketch(type(call), tuple(fields), call.saves, tuple(by_name))

    def kernels(self, device: Device) -> set[Spec]:
        ranges = [values for _, values in self.ranges]
        if math.prod(map(len, ranges)) <= MOST_PLANNED:
            calls = self._calls(itertools.product(*ranges))
            return {spec for call in calls for spec in call.kernels(device)}
        kinds: defaultdict[frozenset, list[Operator]] = defaultdict(list)
        for call in self._calls(self._probes()):
            kinds[frozenset(call.candidates(device))].append(call)
        # The probes meet a kind twice, unless it has only one shape, as when a lone symbol is 1.
        found = (
            kind if len(calls) > 1 else calls[0].kernels(device) for kind, calls in kinds.items()
        )
        return {spec for specs in found for spec in specs}

    def _expressions(self) -> set:
        layouts = (x for x in self.fields if isinstance(x, Layout))
        return {size for layout in layouts for size in layout.sizes if not isinstance(size, int)}

    def _probes(self) -> Iterator[tuple[int, ...]]:
        """Combine the symbols' residues in every way, then send one at a time up the ladder."""
        ranges, residues = [values for _, values in self.ranges], []
        for symbol, values in self.ranges:
            # In a product a size counts only by the power of two that divides it.
            sizes = (x for x in self._expressions() if symbol in x.free_symbols)
            is_factor = all(
                x.is_polynomial() and not x.is_Add and x.as_poly().is_monomial for x in sizes
            )
            classes = defaultdict(list)
            for x in values[: 2 * TMA_ALIGNMENT + 2]:
                residue = math.gcd(x, TMA_ALIGNMENT) if is_factor else x % TMA_ALIGNMENT
                classes[residue, min(x, 2)].append(x)
            residues.append([x for alike in classes.values() for x in alike[:2]])
        yield from itertools.product(*residues)
        ladders = [[values[0], *(x for x in LADDER if x in values)] for values in ranges]
        for others in (
            [x[0] for x in ladders],
            [x[len(x) // 4 * 2 - (len(x) > 3)] for x in ladders],
        ):
            for i, ladder in enumerate(ladders):
                yield from ((*others[:i], x, *others[i + 1 :]) for x in ladder)

    def _calls(self, points: Iterable[tuple[int, ...]]) -> Iterator[Operator]:
        """Yield, on meta tensors, the distinct calls that these values of the symbols make."""
        symbols, expressions, seen = [x for x, _ in self.ranges], self._expressions(), set()
        for point in points:
            values = dict(zip(symbols, point, strict=True))
            sizes = {x: int(x.xreplace(values)) for x in expressions}
            if (key := tuple(sizes.values())) in seen or min(key, default=0) < 0:
                continue
            seen.add(key)
            *arguments, out = (
                Layout(x.dtype, tuple(sizes.get(n, n) for n in x.sizes)).on_meta()
                if isinstance(x, Layout)
                else x
                for x in self.fields
            )
            yield from _launches(self.declaration(*arguments, out=out, saves=self.saves))


def _launches(call: Operator) -> list[Operator]:
    """List the calls that launch kernels for this one."""
    try:
        call.validate()
    except ValueError:  # the ranges do not say how symbols are related
        return []
    if not call.composite:
        return [call] * all(0 not in output.shape for output in call.outputs())
    with rehearse() as steps:
        call.reference()
    return [each for step in steps for each in _launches(step)]


def list_kernels(sketches: Iterable[Sketch], device: Device) -> set[Spec]:
    with torch_private.without_fake_mode(), torch.no_grad(), torch_private.without_autocast():
        return {spec for sketch in set(sketches) for spec in sketch.kernels(device)}
