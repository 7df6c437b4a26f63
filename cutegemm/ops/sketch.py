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
        found: Any = (n.node.expr if isinstance(n, SymInt) else n for n in sizes)
        return Layout(
            x.dtype, tuple(n if getattr(n, "free_symbols", ()) else int(n) for n in found)
        )

    def on_meta(self) -> Tensor:
        rank = len(self.sizes) // 2
        shape, strides, offset = self.sizes[:rank], self.sizes[rank:-1], self.sizes[-1]
        last = sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
        storage = torch.empty(offset + last + 1, dtype=self.dtype, device="meta")
        return storage.as_strided(shape, strides, offset)


class Variable(NamedTuple):
    """Symbols that always have the same value."""

    symbols: tuple
    values: range
    example: int


class Sketch(NamedTuple):
    declaration: type[Operator]
    fields: tuple  # the call's arguments and its `out`, with a Layout for each tensor
    saves: bool
    variables: tuple[Variable, ...]

    @staticmethod
    def of(call: Operator, known: Mapping[Any, range] | None = None) -> "Sketch":
        """A symbol has the range that torch has found for it, unless `known` has one."""
        found = {}
        for _, x in call.tensors():
            for size in (*x.shape, *x.stride(), x.storage_offset()):
                for symbol in size.node.expr.free_symbols if isinstance(size, SymInt) else ():
                    low, high, example = torch_private.describe_symbol(size, symbol)
                    own = range(int(max(low, 0)), int(min(high, ANY_SIZE[-1])) + 1)
                    values = (known or {}).get(symbol, own)
                    found[symbol.name] = Variable((symbol,), values, example or values[:3][-1])
        fields = (Layout.of(x) if torch.is_tensor(x) else x for x in (*call.arguments(), call.out))
        return Sketch(type(call), tuple(fields), call.saves, tuple(found[x] for x in sorted(found)))

    def kernels(self, device: Device) -> set[Spec]:
        sketch = self._with_ties()
        ranges = [x.values for x in sketch.variables]
        if math.prod(map(len, ranges)) <= MOST_PLANNED:
            calls = sketch._calls(itertools.product(*ranges))
            return {spec for call in calls for spec in call.kernels(device)}
        kinds: defaultdict[frozenset, list[Operator]] = defaultdict(list)
        for call in sketch._calls(sketch._probes()):
            kinds[frozenset(call.candidates(device))].append(call)
        # The probes meet a kind twice, unless it has only one shape, as when a lone symbol is 1.
        found = (kind if len(met) > 1 else met[0].kernels(device) for kind, met in kinds.items())
        return {spec for specs in found for spec in specs}

    def _with_ties(self) -> "Sketch":
        """Join the symbols that are equal, and that the call's checks do not let change alone.

        The operators add no guards, so torch does not know that q's batch is k's.
        """
        examples, groups = [x.example for x in self.variables], defaultdict(list)
        for i, x in enumerate(self.variables):
            moved = ((*examples[:i], n, *examples[i + 1 :]) for n in (x.example + 1, 2 * x.example))
            is_free = len(examples) == 1 or any(True for _ in self._calls(moved))
            groups[x.example, is_free and x].append(x)
        joined = (
            min(tied, key=lambda x: len(x.values))._replace(symbols=sum((x[0] for x in tied), ()))
            for tied in groups.values()
        )
        return self._replace(variables=tuple(joined))

    def _expressions(self) -> set:
        layouts = (x for x in self.fields if isinstance(x, Layout))
        return {size for layout in layouts for size in layout.sizes if not isinstance(size, int)}

    def _probes(self) -> Iterator[tuple[int, ...]]:
        """Combine the residues in every way, twice. Then send each variable up the ladder."""
        residues = []
        for symbols, values, _ in self.variables:
            # In a product, a size counts only by the power of two that divides it.
            sizes = (x for x in self._expressions() if x.free_symbols & {*symbols})
            is_factor = all(x.is_polynomial() and x.as_poly().is_monomial for x in sizes)
            classes = defaultdict(list)
            for n in values[: 2 * TMA_ALIGNMENT + 2]:
                residue = math.gcd(n, TMA_ALIGNMENT) if is_factor else n % TMA_ALIGNMENT
                classes[residue, min(n, 2)].append(n)
            residues.append(classes.values())
        for end in (0, -1):
            yield from itertools.product(*([alike[end] for alike in each] for each in residues))
        examples = [x.example for x in self.variables]
        for i, (_, values, example) in enumerate(self.variables):
            rungs = example, 2 * example, values[0], values[: 2**18][-1], *LADDER
            yield from ((*examples[:i], n, *examples[i + 1 :]) for n in rungs if n in values)

    def _calls(self, points: Iterable[tuple[int, ...]]) -> Iterator[Operator]:
        """Yield, on meta tensors, the distinct calls that these values of the variables make."""
        expressions, seen = self._expressions(), set()
        for point in points:
            pairs = zip(self.variables, point, strict=True)
            values = {symbol: n for variable, n in pairs for symbol in variable.symbols}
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
