"""Lets `torch.onnx.export` write cutegemm's ops as standard ONNX. docs/deploy.md is its manual.

The exporter captures a model with `torch.export`, which keeps our ops, and then traces that graph
again to make it functional and to decompose it. In this second trace each of our ops is replaced by
its form in torch's own operations, which the exporter knows how to translate. So nothing here
imports onnx, and an eager call never comes this way.
"""

import sys
from typing import Any

import torch

from cutegemm.export.forms import standard_form
from cutegemm.export.tracing import call_of, replace_call
from cutegemm.ops.define import definitions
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
    with mode:
        return replace_call(call_of(op, arguments, keywords), standard_form)
