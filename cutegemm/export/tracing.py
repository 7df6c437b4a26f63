"""Replaces one of our ops while torch traces an exported graph again."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutegemm.ops.alignment import example
from cutegemm.ops.define import definitions
from cutegemm.ops.operator import Operator, Output


def call_of(op: Any, arguments: tuple, keywords: dict[str, Any]) -> Operator:
    name = op.name().removeprefix("cutegemm::")
    out, *fields = arguments if name.endswith("_out") else (None, *arguments)
    saves = name.endswith("_keeping")
    return definitions[name].declaration(*fields, **keywords, out=out, saves=saves)


def replace_call(call: Operator, compute: Callable[[Operator], list[Tensor]]) -> Any:
    """Return what the op would, given another way to compute its outputs."""
    results = [*map(_laid_out, compute(call), call.outputs())]
    if call.out is not None:
        call.out.copy_(results[0])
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
