"""Each library's way to compute a case. Given the operands, a way returns the call to time."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cutegemm
from cutegemm.bench.contest import Call
from cutegemm.bench.peers import OURS
from cutegemm.bench.rows.suites import Case, Operands

EAGER, INDUCTOR, LIGER = "eager", "Inductor", "Liger"
EPS = 1e-5


def list_ways(case: Case) -> dict[str, Callable[[Operands], Call]]:
    ours, written_out = getattr(cutegemm, case.operator), IN_TORCH[case.operator]
    functions = {OURS: functools.partial(ours, eps=EPS) if "norm" in case.operator else ours}
    if not case.vocabulary:
        functions[EAGER] = written_out
    functions[INDUCTOR] = _compiled(written_out)
    if case.vocabulary and importlib.util.find_spec("liger_kernel"):
        functions[LIGER] = _liger
    return {name: functools.partial(bind, function) for name, function in functions.items()}


def bind(function: Callable, operands: Operands) -> Call:
    def call() -> tuple[Tensor, ...]:
        trains = bool(operands.grads)
        leaves = {name: x.detach().requires_grad_(trains) for name, x in operands.trained.items()}
        outs = function(**leaves, **operands.fixed)
        outs = outs if isinstance(outs, tuple) else (outs,)
        grads = torch.autograd.grad(outs, [*leaves.values()], operands.grads) if trains else ()
        return *(out.detach() for out in outs), *grads

    return call


def _compiled(function: Callable) -> Callable:
    torch.compiler.reset()  # Dynamo compiles a function for only eight shapes
    return torch.compile(function, fullgraph=True, dynamic=False)


def _norm(norm: Callable, x: Tensor, residual: Tensor | None, *parameters: Tensor) -> Any:
    x = x if residual is None else x + residual
    normalised = norm(x, x.shape[-1:], *parameters, EPS)
    return normalised if residual is None else (normalised, x)


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]


def _loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    logits = F.linear(x, weight)
    return F.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), target)


def _liger(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    functional = importlib.import_module("liger_kernel.transformers.functional")
    return functional.liger_fused_linear_cross_entropy(x, weight, target)


IN_TORCH: dict[str, Callable] = {
    "rms_norm": lambda x, weight, residual=None: _norm(F.rms_norm, x, residual, weight),
    "layer_norm": lambda x, weight, bias, residual=None: _norm(
        F.layer_norm, x, residual, weight, bias
    ),
    "softmax": lambda x: x.softmax(-1),
    "rope": _rope,
    "linear_cross_entropy": _loss,
}
