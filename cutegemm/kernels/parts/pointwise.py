"""The functions of a chain, on one Float32. They are the hardware's fast ones, as Triton's are."""

import math
import operator
from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Numeric

from cutegemm.kernels.parts import chains
from cutegemm.kernels.parts.activations import LOG2_E, activate, normal_tail


def call(dtype: type[Numeric], name: str, *arguments: Any) -> Any:
    """Apply a function. `dtype` is that of the operands, and so of the outputs."""
    operands = [Float32(x) if isinstance(x, float) else x for x in arguments]
    if name == "narrow":
        return operands[0].to(dtype).to(Float32)
    if name in chains.ACTIVATIONS:
        return activate(name, operands[0], rounded=True)
    return FUNCTIONS[name](*operands)


def _instruction(name: str) -> Callable[..., Float32]:
    def issue(*operands: Float32) -> Float32:
        text = f"{name}.f32 {{$w0}}, {', '.join(f'{{$r{i}}}' for i in range(len(operands)))};"
        return cute.arch.inline_ptx(text, write_only_types=[Float32], read_only_args=[*operands])

    return issue


def _where(condition: Boolean, yes: Float32, no: Float32) -> Float32:
    return Float32(cutlass.select_(condition, yes, no))


def _exp(x: Float32) -> Float32:
    return cute.math.exp2(x * LOG2_E, fastmath=True)


def _erf(x: Float32) -> Float32:
    """Near 0 the tail's error would be large beside the result, and the first term will do."""
    far = 1.0 - 2.0 * normal_tail(x * math.sqrt(2))
    near = cute.math.absf(x) < 2**-7
    return _where(near, x * (2 / math.sqrt(math.pi)), _where(x < 0.0, -far, far))


FUNCTIONS: dict[str, Callable] = {
    **{x: getattr(operator, x) for x in ("neg", "add", "sub", "mul", "lt", "le", "gt", "ge", "eq")},
    "ne": lambda x, y: (x == y) ^ Boolean(True),  # which is true of a NaN
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": lambda x: x ^ Boolean(True),
    "where": _where,
    "abs": cute.math.absf,
    "minimum": _instruction("min.NaN"),
    "maximum": _instruction("max.NaN"),
    "div": _instruction("div.full"),
    "reciprocal": _instruction("rcp.approx"),
    "sqrt": _instruction("sqrt.approx"),
    "rsqrt": _instruction("rsqrt.approx"),
    "exp": _exp,
    "log": lambda x: _instruction("lg2.approx")(x) * math.log(2),
    "tanh": lambda x: cute.math.tanh(x, fastmath=True),
    "sigmoid": lambda x: cute.arch.rcp_approx(1.0 + _exp(-x)),
    "erf": _erf,
}
