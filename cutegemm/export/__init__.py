"""Lets `torch.onnx.export` write cutegemm's ops as standard ONNX. docs/deploy.md is its manual.

The exporter captures a model with `torch.export`, which keeps our ops, and then traces that graph
again to make it functional and to decompose it. In this second trace each of our ops is replaced by
its form in torch's own operations, which the exporter knows how to translate. So nothing here
imports onnx, and an eager call never comes this way.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from cutegemm.export.forms import standard_form
from cutegemm.ops.alignment import example
from cutegemm.ops.define import definitions
from cutegemm.ops.operator import Output
from cutegemm.torch_private import FunctionalTensorMode

_library = torch.library.Library("cutegemm", "FRAGMENT")


def register_onnx_forms() -> None:
    """Give every op that has been defined its form, or its refusal."""
    for name in definitions:
        op = getattr(torch.ops.cutegemm, name).default
        torch.library.register_torch_dispatch(op, FunctionalTensorMode, _trace, lib=_library)


def _trace(mode: Any, op: Any, types: Any, arguments: tuple, keywords: dict) -> Any:
    if not ("torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()):
        return mode.__torch_dispatch__(op, types, arguments, keywords)
    name = op.name().removeprefix("cutegemm::")
    out, *fields = arguments if name.endswith("_out") else (None, *arguments)
    call = definitions[name].declaration(*fields, out=out, saves=name.endswith("_keeping"))
    with mode:
        results = [*map(_laid_out, standard_form(call), call.outputs())]
        if out is not None:
            out.copy_(results[0])
            return None
    return results[0] if len(results) == 1 else tuple(results)


def _laid_out(result: Tensor, output: Output) -> Tensor:
    """Give a result the op's type and order in memory, on which the graph's later views rely."""
    dims = range(result.dim())
    order = sorted(dims, key=lambda dim: -(example(output.strides[dim]) or sys.maxsize))
    dense = result.to(output.dtype).permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(dim) for dim in dims])
