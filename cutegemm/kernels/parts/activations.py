"""Activations, each a function from one Float32 to one Float32.

A built-in one is known by its name. A user's is known by its traced code, which holds the values
of all that it read, can be sent to another process, and is compiled exactly as it was traced.
"""

import functools
import math
import re
from collections.abc import Callable

import cutlass
import cutlass.cute as cute
from cutlass import Float32
from cutlass._mlir import ir
from cutlass._mlir.dialects import func

LOG2_E = math.log2(math.e)


def activate(function: str, x: Float32, rounded: bool) -> Float32:
    """Apply an activation. `rounded` says that the result will be rounded to 16 bits.

    The built-in ones then use the hardware's tanh, which is one special instruction where an
    exponential and a reciprocal are two. It errs by up to 8e-6, which adds 4e-6 |x| to them.
    """
    return globals()[function](x, rounded) if function.isidentifier() else _inline(function, x)


def relu(x: Float32, rounded: bool) -> Float32:
    return cute.arch.fmax(x, 0.0, nan=True)  # a NaN stays a NaN, as in torch


def gelu(x: Float32, rounded: bool) -> Float32:
    """Compute x Φ(x), for half the instructions of erf and none of its branches."""
    if rounded:  # a minimax fit makes (1 + tanh) / 2 err from Φ by at most 1.5e-6
        square, half, series = x * x, 0.5 * x, Float32(1.42507643e-06)
        for coefficient in (-3.66945597e-05, -8.78214136e-05, 0.0363922787, 0.797869715):
            series = series * square + coefficient
        return half + half * cute.math.tanh(x * series, fastmath=True)
    tail = normal_tail(x)
    # A product with x, so that +∞ stays and -∞ is NaN, as in torch.
    return x * Float32(cutlass.select_(x > 0.0, 1.0 - tail, tail))


def normal_tail(x: Float32) -> Float32:
    """Compute Φ(-|x|) within 1e-7, by Abramowitz and Stegun's 7.1.26."""
    t = cute.arch.rcp_approx(1.0 + 0.3275911 / math.sqrt(2) * cute.math.absf(x))
    series = Float32(0.5 * 1.061405429)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = series * t + 0.5 * coefficient
    return series * t * cute.math.exp2(-0.5 * LOG2_E * x * x, fastmath=True)


def gelu_tanh(x: Float32, rounded: bool) -> Float32:
    if rounded:
        scale, half = math.sqrt(2 / math.pi), 0.5 * x
        return half + half * cute.math.tanh(x * (scale + 0.044715 * scale * (x * x)), fastmath=True)
    scale = -2 * math.sqrt(2 / math.pi) * LOG2_E  # (1 + tanh u) / 2 is sigmoid(2u)
    return x * _one_over_one_plus_exp2(x * (scale + 0.044715 * scale * (x * x)))


def silu(x: Float32, rounded: bool) -> Float32:
    if rounded:
        half = 0.5 * x
        return half + half * cute.math.tanh(half, fastmath=True)
    return x * _one_over_one_plus_exp2(-LOG2_E * x)


def _one_over_one_plus_exp2(x: Float32) -> Float32:
    return cute.arch.rcp_approx(1.0 + cute.math.exp2(x, fastmath=True))


_context = functools.cache(ir.Context)  # making one takes ten times as long as a trace


def trace(function: Callable[[Float32], Float32]) -> str:
    """Run a user's activation on a symbolic value, and return its code as one line of MLIR."""
    with _context(), ir.Location.unknown():
        module, scalar = ir.Module.create(), Float32.mlir_type
        with ir.InsertionPoint(module.body):
            traced = func.FuncOp("activation", ([scalar], [scalar]))
        with ir.InsertionPoint(body := traced.add_entry_block()):
            func.ReturnOp([Float32(function(Float32(body.arguments[0]))).ir_value()])
        return re.sub(r"\s*\n\s*", " ", str(traced)).strip()


def _inline(code: str, x: Float32) -> Float32:
    module = ir.Module.parse(code)
    body = module.body.operations[0].regions[0].blocks[0]
    body.arguments[0].replace_all_uses_with(x.ir_value())
    *operations, returned = body.operations
    for operation in operations:
        ir.InsertionPoint.current.insert(operation.detach_from_parent())
    result = returned.operands[0]
    returned.erase()
    return Float32(result)
