"""Finds, in a Relax function, a product and the calls after it that its epilogue can take."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import tvm
from tvm import relax
from tvm_ffi import structural_equal

from cutegemm.export import operators
from cutegemm.export.operators import Named

DTYPES: dict[str, Any] = {"float16": "fp16", "bfloat16": "bf16"}
ACTIVATIONS = {f"relax.nn.{name}": name for name in ("relu", "gelu", "gelu_tanh", "silu")}
ADDENDS = ("bias", "residual", "post_residual")  # in the order of the operators' arguments


@dataclass
class Match:
    named: Named
    x: relax.Expr
    weight: relax.Expr
    tail: int  # x's last dimensions. The others together are the entry's size.
    out: relax.Var
    addends: dict[str, relax.Expr] = field(default_factory=dict)

    @property
    def inputs(self) -> list[relax.Expr]:
        return [self.x, self.weight, *(self.addends[x] for x in ADDENDS if x in self.addends)]

    @property
    def size(self) -> int | None:
        lead = _sizes(self.x)[: -self.tail]
        return None if None in lead else math.prod(lead)

    @property
    def row(self) -> int:
        return math.prod(_sizes(self.x)[-self.tail :])


def _sizes(tensor: relax.Expr) -> list[Any]:
    """None stands for a dynamic size. A tensor of unknown shape has no sizes."""
    shape = getattr(getattr(tensor.ty, "shape", None), "values", ())
    return [int(x) if isinstance(x, tvm.tirx.IntImm) else None for x in shape]


def _name(value: Any) -> str:
    return value.op.name if isinstance(getattr(value, "op", None), tvm.ir.Op) else ""


def _dtype(tensor: relax.Expr) -> str:
    return str(tensor.ty.dtype)


def find_matches(function: relax.Function) -> Iterator[Match]:
    for block in function.body.blocks:
        if isinstance(block, relax.DataflowBlock):
            yield from _Block(block)


class _Block:
    def __init__(self, block: relax.DataflowBlock) -> None:
        self.values = {x.var: x.value for x in block.bindings if isinstance(x, relax.VarBinding)}
        self.users, self.claimed = relax.analysis.udchain(block), set[relax.Var]()

    def __iter__(self) -> Iterator[Match]:
        begin = {"relax.matmul": self._linear, "relax.nn.conv2d": self._conv}
        for var, call in self.values.items():
            if _name(call) not in begin or len({*map(_dtype, call.args)}) > 1:
                continue
            if (dtype := _dtype(call.args[0])) not in DTYPES:
                continue
            if not (match := begin[_name(call)](var, call, DTYPES[dtype])) or match.size == 0:
                continue
            cast = self._next(var)
            if _dtype(var) == "float32" and _name(self.values.get(cast)) == "relax.astype":
                match.out = cast  # as ToMixedPrecision leaves it
            if _dtype(match.out) == dtype:
                while (after := self._next(match.out)) is not None and self._take(match, after):
                    match.out = after
                    self.claimed.add(after)
                yield match

    def _next(self, var: relax.Var) -> relax.Var | None:
        """Return the variable's only user, unless it is needed outside the block."""
        users = self.users.get(var, []) if isinstance(var, relax.DataflowVar) else []
        is_free = len(users) == 1 and users[0] in self.values and users[0] not in self.claimed
        return users[0] if is_free else None

    def _linear(self, var: relax.Var, call: relax.Call, dtype: Any) -> Match | None:
        x, weight = call.args
        if len(sizes := _sizes(weight)) != 2 or not all(sizes) or _sizes(x)[-1:] != sizes[:1]:
            return None
        (k, n), source = sizes, self.values.get(weight, weight)
        is_permuted = _name(source) == "relax.permute_dims"
        k_major = is_permuted and [*(source.attrs.axes or (1, 0))] == [1, 0]
        if k % 8 or (n % 8 and not k_major):  # TMA could not address an operand
            return None
        named = operators.Linear(n=n, k=k, dtype=dtype, transposed=not k_major)
        return Match(named, x, source.args[0] if k_major else weight, 1, var)

    def _conv(self, var: relax.Var, call: relax.Call, dtype: Any) -> Match | None:
        (x, weight), given = call.args, call.attrs
        image, filters, padding = _sizes(x)[1:], _sizes(weight), [*map(int, given.padding)]
        if (given.data_layout, given.kernel_layout, given.out_layout) != ("NHWC", "OHWI", "NHWC"):
            return None
        if len(image) != 3 or len(filters) != 4 or not all((*image, *filters)):
            return None
        if given.groups != 1 or padding[:2] != padding[2:] or filters[0] % 8:
            return None
        window = image[:2], filters[1:3], given.strides, padding[:2], given.dilation
        pairs: Any = [(int(height), int(width)) for height, width in window]
        named = operators.Conv2d(image[2], filters[0], *pairs, dtype=dtype)
        return Match(named, x, weight, 3, var)

    def _take(self, match: Match, var: relax.Var) -> bool:
        call, named = self.values[var], match.named
        is_late = getattr(named, "activation", None) is not None
        if _name(call) in ACTIVATIONS and not is_late:
            match.named = msgspec.structs.replace(named, activation=ACTIVATIONS[_name(call)])
            return True
        if _name(call) != "relax.add" or not structural_equal(var.ty, match.out.ty):
            return False
        others = [x for x in call.args if not x.same_as(match.out)]
        if not others or not isinstance(others[0].ty, relax.TensorType):
            return False
        sizes, roles = _sizes(addend := others[0]), []
        if not is_late and sizes[-1:] == _sizes(var)[-1:] and all(x == 1 for x in sizes[:-1]):
            roles.append("bias")
        if structural_equal(addend.ty, var.ty):
            roles.append("post_residual" if is_late else "residual")
        for role in roles:
            if getattr(named, role, None) is False:
                match.named = msgspec.structs.replace(named, **{role: True})
                match.addends[role] = addend
                return True
        return False
