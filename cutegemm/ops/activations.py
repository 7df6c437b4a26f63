"""The built-in activations, each in torch and with its derivative. This is their only list.

Their device code is in kernels/parts/activations.py, as functions of the same names.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cutegemm.ops.operator import refuse_gradient

aten = torch.ops.aten


class BuiltIn(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # `grad * forward'(x)`, given grad and x
    chain: str  # the same as a chain, in which `x` is the gradient and `t0` the activation's input


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return aten.silu_backward(grad, x)
    sigmoid = torch.sigmoid(x)  # aten's kernel has no derivative of its own
    return grad * sigmoid * (1 + x * (1 - sigmoid))


def _gelu(x: Tensor) -> Tensor:
    return F.gelu(x).where(x != torch.inf, x)  # on the CPU, torch's own may make NaN of +∞


_HALF_ROOT, _TANH_SCALE = math.sqrt(0.5), math.sqrt(2 / math.pi)

ACTIVATIONS = {
    "relu": BuiltIn(
        F.relu, lambda grad, x: aten.threshold_backward(grad, x, 0), "where(le(t0, 0), 0, x)"
    ),
    "gelu": BuiltIn(
        F.gelu,
        aten.gelu_backward,
        f"x * (0.5 + 0.5 * erf({_HALF_ROOT} * t0) + {_TANH_SCALE / 2} * t0 * exp(-0.5 * t0 * t0))",
    ),
    "gelu_tanh": BuiltIn(
        functools.partial(F.gelu, approximate="tanh"),
        functools.partial(aten.gelu_backward, approximate="tanh"),
        f"u = {_TANH_SCALE} * t0; v = 0.044715 * t0 * t0; t = tanh(u + u * v); "
        "0.5 * x * (1 + t + (1 - t * t) * (u + 3 * u * v))",
    ),
    "silu": BuiltIn(F.silu, _silu_backward, "s = sigmoid(t0); x * s * (1 + t0 * (1 - s))"),
}
ADVICE = (
    f"pass one of {', '.join(map(repr, ACTIVATIONS))}, "
    "or a CuTe DSL function from one Float32 to one Float32"
)


def is_traced(activation: str | None) -> bool:
    """Whether an op's activation is a user's, which travels as its traced code."""
    return activation is not None and activation.startswith("func.func")


def has_derivative(activation: str | None) -> bool:
    """Whether a user's activation came with its derivative, whose code is then a second line."""
    return activation is not None and "\n" in activation


def check_activation(activation: str | None) -> None:
    if activation is not None and activation not in ACTIVATIONS and not is_traced(activation):
        raise ValueError(f"activation {activation!r} is unknown: {ADVICE}")


def require_derivative(activation: str | None) -> None:
    """Refuse to record a gradient through a user's activation whose derivative is not known."""
    if is_traced(activation) and not has_derivative(activation):
        refuse_gradient("a DSL activation", "also pass its derivative, as derivative=")


def refuse_second_derivative(*grads: Tensor | None) -> None:
    """`grads` are those of a user's derivative, which the forward pass has saved."""
    if any(grad is not None for grad in grads):
        raise RuntimeError("a DSL activation has no second derivative: apply it in torch")


def activate(activation: str | None, x: Tensor) -> Tensor:
    """Apply an activation in an operator's reference."""
    if is_traced(activation):
        raise ValueError(
            f"activation is a DSL function, which runs only on a Hopper GPU, not on {x.device}: "
            "leave it out, and apply it to the result in torch"
        )
    if activation is None:
        return x
    return _gelu(x) if activation == "gelu" else ACTIVATIONS[activation].forward(x)
