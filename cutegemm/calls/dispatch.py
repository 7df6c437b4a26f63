"""The way from a public call to its launch: long the first time, one lookup after that."""

import math
from typing import Any, NamedTuple

import torch

from cutegemm.calls.decision import decide
from cutegemm.calls.launch import Launcher
from cutegemm.calls.lowering import contiguous_strides
from cutegemm.calls.overlap import check_apart, check_distinct_elements
from cutegemm.calls.request import (
    Form,
    Request,
    as_scale,
    check_arguments,
    check_devices,
    refuse_gradients,
    resolve_activation,
)
from cutegemm.jit.device import describe_device
from cutegemm.planning.plan import Choice
from cutegemm.planning.problem import TMA_ALIGNMENT

MAX_REMEMBERED = 16384  # calls; forgetting one costs its planning again, but no compilation


class Prepared(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    launcher: Launcher | None  # None for an empty result

    def run(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        out: torch.Tensor | None,
        c: torch.Tensor | None,
        bias: torch.Tensor | None,
        alpha: float,
        beta: float,
    ) -> torch.Tensor:
        if out is None:
            out = torch.empty_strided(
                self.shape, self.strides, dtype=self.dtype, device=self.device
            )
        if self.launcher is not None:
            self.launcher.launch(a, b, out, c, bias, alpha, beta)
        return out


_prepared: dict[tuple, Prepared] = {}


def prepare(request: Request, ignore_c: bool = False, choice: Choice | None = None) -> Prepared:
    """Check, plan and compile. The tuner and the tests bring their own `choice`."""
    shape = check_arguments(request)
    activation = resolve_activation(request.activation)
    check_devices(request)
    launcher, device = None, request.a.device
    if math.prod(shape):
        if request.out is not None:
            check_distinct_elements(request.out)
        used = request._replace(c=None) if ignore_c else request
        lowered, plan, _ = decide(used, shape, describe_device(device.index), choice)
        launcher = Launcher(lowered, plan, activation, device)
    return Prepared(shape, contiguous_strides(shape), request.result_dtype(), device, launcher)


def forget_calls() -> None:
    _prepared.clear()


def _form_of(x: torch.Tensor) -> tuple:
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % TMA_ALIGNMENT


def dispatch(
    form: Form,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    c: torch.Tensor | None,
    out: torch.Tensor | None,
    activation: Any,
    out_dtype: torch.dtype | None,
    alpha: float,
    beta: float,
) -> torch.Tensor:
    arguments = (form, a, b, bias, c, out, activation, out_dtype)
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = as_scale("alpha", alpha), as_scale("beta", beta)
    key: tuple | None = None
    try:
        key = (
            form.b_transposed,
            _form_of(a),
            _form_of(b),
            bias is None or _form_of(bias),
            c is None or _form_of(c),
            out is None or _form_of(out),
            activation,
            out_dtype,
            beta == 0,
        )
        prepared = _prepared.get(key)
    except (AttributeError, RuntimeError, TypeError):  # the checks will say which argument it was
        prepared = key = None
    if prepared is None:
        prepared = prepare(Request(*arguments), ignore_c=beta == 0)
        if len(_prepared) >= MAX_REMEMBERED:
            forget_calls()
        if key is not None:
            _prepared[key] = prepared

    # What the key does not tell is checked on every call.
    if torch.is_grad_enabled():
        for tensor in (a, b, bias, c, out):
            if tensor is not None and tensor.requires_grad:
                refuse_gradients(Request(*arguments))
    if out is not None and prepared.launcher is not None:
        check_apart(Request(form, a, b, bias, None if beta == 0 else c), out)
        torch.autograd.graph.increment_version(out)
    return prepared.run(a, b, out, c, bias, alpha, beta)
