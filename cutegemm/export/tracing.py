"""Replaces our ops while torch traces an exported graph again, to make it functional."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from cutegemm.export.forms import standard_form
from cutegemm.ops.alignment import example
from cutegemm.ops.define import definitions
from cutegemm.ops.operator import Operator, Output

Form = Callable[[Operator], list[Tensor]]  # another way to compute a call's outputs

_form: ContextVar[Form | None] = ContextVar("form", default=None)


@contextlib.contextmanager
def replacing_by(form: Form) -> Iterator[None]:
    token = _form.set(form)
    try:
        yield
    finally:
        _form.reset(token)


def trace(mode: Any, op: Any, types: Any, arguments: tuple, keywords: dict) -> Any:
    for_onnx = "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
    if not (form := standard_form if for_onnx else _form.get()):
        return mode.__torch_dispatch__(op, types, arguments, keywords)
    name = op.name().removeprefix("cutegemm::")
    out, *fields = arguments if name.endswith("_out") else (None, *arguments)
    call = definitions[name].declaration(*fields, out=out, saves=name.endswith("_keeping"))
    with mode:
        results = [*map(_laid_out, form(call), call.outputs())]
        if out is not None:
            out.copy_(results[0])
            return None
    return results[0] if len(results) == 1 else tuple(results)


def memory_order(strides: Sequence[Any]) -> list[int]:
    """List the dimensions from the slowest in memory to the fastest."""
    return sorted(range(len(strides)), key=lambda dim: -(example(strides[dim]) or sys.maxsize))


def _laid_out(result: Tensor, output: Output) -> Tensor:
    """Give a result the op's type and order in memory, on which the graph's later views rely."""
    order = memory_order(output.strides)
    dense = result.to(output.dtype).permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(dim) for dim in range(len(order))])
