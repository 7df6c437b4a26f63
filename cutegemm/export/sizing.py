"""Finds the one size by which a traced call with dynamic shapes can be looked up in a table."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegemm.export.table import MAX_SIZES
from cutegemm.export.tapes import NeedsTorch
from cutegemm.export.tracing import memory_order
from cutegemm.ops.attention import Attention
from cutegemm.ops.conv import Conv
from cutegemm.ops.gated_linear import GatedLinear
from cutegemm.ops.gemm import Gemm
from cutegemm.ops.norms import AddNorm, Norm
from cutegemm.ops.operator import Operator
from cutegemm.ops.rope import Rope
from cutegemm.ops.softmax import Softmax

# The operators that can go into a table. Where the rows are independent, the fields that have them.
ROWS: dict[type[Operator], tuple[str, ...]] = {
    Gemm: ("a", "bias", "c", "gamma", "post_residual"),
    GatedLinear: ("x", "b_gate", "b_up"),
    Norm: ("x", "residual"),
    AddNorm: ("x", "residual"),
    Attention: (),
    Conv: (),
    Rope: (),
    Softmax: (),
}


class Sized(NamedTuple):
    traced: Operator
    size: Any  # which may be symbolic
    sizes: range
    shapes: dict[str, list]  # of each tensor, with expressions in `symbol`
    symbol: Any
    rows: tuple | None = None  # the dimensions that were flattened into the size

    @property
    def in_parts(self) -> bool:
        return self.rows is not None

    def call(self, size: int) -> Operator:
        """Make the call of one size, on dense meta tensors."""
        tensors: dict[str, Any] = {}
        for name, x in self.traced.tensors():
            shape = [_evaluate(each, self.symbol, size) for each in self.shapes[name]]
            order = memory_order(x.stride())
            tensors[name] = torch.empty_permuted(shape, order, dtype=x.dtype, device="meta")
        return dataclasses.replace(self.traced, **tensors)

    def key(self) -> str:
        """Calls with the same key share an entry."""
        calls = self.call(self.sizes[0]), self.call(self.sizes[-1])
        strides = [x.stride() for call in calls for _, x in call.tensors()]
        return repr((calls, strides, self.sizes))

    def restore(self, result: Tensor) -> Tensor:
        return result if self.rows is None else result.view(*self.rows, result.shape[-1])


def _evaluate(expression: Any, symbol: Any, size: int) -> int:
    if isinstance(expression, int):
        return expression
    return size if expression == symbol else int(expression.xreplace({symbol: size}))


def _expression(size: Any) -> Any:
    return size if isinstance(size, int) else size.node.expr


def open_size(call: Operator, max_rows: int) -> Sized:
    """Raise `NeedsTorch` if there is no such size."""
    if type(call) not in ROWS:
        raise NeedsTorch("it has no entry in a table")
    if any(isinstance(x, torch.SymInt | torch.SymFloat) for x in call.arguments()):
        raise NeedsTorch("a setting depends on a dynamic size")
    if call.out is not None:  # the result is copied there
        call = dataclasses.replace(call, out=None, out_dtype=call.out.dtype)  # type: ignore[call-arg]
    if ROWS[type(call)] and not (isinstance(call, Gemm) and call.b.dim() != 2):
        return _by_rows(call, max_rows)

    shapes = {name: [*map(_expression, x.shape)] for name, x in call.tensors()}
    dynamic = [s for _, x in call.tensors() for s in x.shape if not isinstance(s, int)]
    symbols = {symbol for size in dynamic for symbol in size.node.expr.free_symbols}
    if not symbols:
        return Sized(call, 1, range(1, 2), shapes, None)
    size = next((x for x in dynamic if {x.node.expr} == symbols), None)
    if size is None:
        raise NeedsTorch("it has more than one dynamic size")
    if (most := _most(size)) > MAX_SIZES:
        raise NeedsTorch(f"its dynamic size needs a Dim with a max of at most {MAX_SIZES}")
    return Sized(call, size, range(1, int(most) + 1), shapes, size.node.expr)


def _most(size: Any) -> Any:
    return size if isinstance(size, int) else size.node.shape_env.bound_sympy(size.node.expr).upper


def _by_rows(call: Operator, max_rows: int) -> Sized:
    first, *others = ROWS[type(call)]
    rows = tuple(getattr(call, first).shape[:-1])
    flat, count = dict[str, Any](), math.prod(rows)
    for name, x in call.tensors():
        if name == first or (name in others and x.dim() > 1):
            flat[name] = x.expand(*rows, x.shape[-1]).contiguous().view(count, x.shape[-1])
    call = dataclasses.replace(call, **flat)
    shapes: dict[str, list] = {name: [*x.shape] for name, x in call.tensors()}
    for name in flat:
        shapes[name][0] = "rows"
    if not all(isinstance(size, int | str) for shape in shapes.values() for size in shape):
        raise NeedsTorch("it has a dynamic size besides its rows")
    if any(0 in shape for shape in shapes.values()) or _most(count) == 0:
        raise NeedsTorch("a tensor is empty")
    if isinstance(count, int):
        return Sized(call, count, range(count, count + 1), shapes, "rows", rows)
    return Sized(call, count, range(1, int(min(_most(count), max_rows)) + 1), shapes, "rows", rows)
