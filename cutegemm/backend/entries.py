"""What the report says of a node, and of a graph."""

import re
from typing import Any

import torch
from torch.fx import Graph, Node

from cutegemm.backend.nodes import family, is_backward, value
from cutegemm.backend.products import factors
from cutegemm.backend.report import Fused, Left
from cutegemm.kernels.parts.hardware import dtype_name
from cutegemm.ops.alignment import example
from cutegemm.ops.define import definitions
from cutegemm.torch_private import without_fake_mode

TERMS = {
    "c": "residual",
    "residual": "residual",
    "mean": "batch norm",
    "grad_sum": "residual",
    "b_gate": "bias",
    "b_up": "up's bias",
    "up_bias": "up's bias",
}  # the report's words for arguments
TERMS |= {name: name for name in ("bias", "gamma", "post_residual")}


def arguments_of(call: Node) -> dict[str, Any]:
    """Name a call's arguments, with the defaults of those that it leaves out."""
    fields = definitions[name_of(call)].declaration.parameters()
    return {x.name: call.args[i] if i < len(call.args) else x.default for i, x in enumerate(fields)}


def name_of(call: Node) -> str:
    return str(call.target).split(".")[1]  # of cutegemm.gemm.default


def describe_call(call: Node, note: str) -> Fused:
    name, arguments = name_of(call), arguments_of(call)
    declaration = definitions[name].declaration
    fakes = {key: value(x) for key, x in arguments.items() if isinstance(x, Node)}
    shape = _sizes(declaration(**arguments | fakes).extents())
    words: dict[str, Any] = {key: arguments.get(key) for key in ("activation", "reduction")} | TERMS
    parts = [words[key] for key, x in arguments.items() if key in words and x is not None]
    if "chain" in arguments:
        note = "; ".join(filter(None, (note, f"its chain is {arguments['chain']!r}")))
    tensors = {key: _on_meta(fake) for key, fake in fakes.items()}
    on_meta = None
    if all(tensor is not None for tensor in tensors.values()):
        on_meta = declaration(**arguments | tensors, saves=name.endswith("_keeping"))
    return Fused(layer_of(call), is_backward(call), shape, name, tuple(parts), note, on_meta)


def describe_left(product: Node, reason: str) -> Left:
    a, b = map(value, factors(product))
    shape = (a.shape[-2], b.shape[-1], a.shape[-1])
    return Left(layer_of(product), is_backward(product), _sizes(shape), reason)


def listing(graph: Graph) -> str:
    """One line for each node, with the type and shape of its result."""
    lines = []
    for node in graph.nodes:
        arguments = [*map(str, node.args), *(f"{key}={x}" for key, x in node.kwargs.items())]
        target = family(node) or getattr(node.target, "__name__", node.target)
        call = "input" if node.op == "placeholder" else f"{target}({', '.join(arguments)})"
        result = value(node)
        kind = ""
        if isinstance(result, torch.Tensor):
            kind = f": {dtype_name(result.dtype)}{list(result.shape)}"
        lines.append(f"return {arguments[0]}" if node.op == "output" else f"{node}{kind} = {call}")
    return "\n".join(lines)


def layer_of(node: Node) -> str:
    """The innermost module's name, as in `named_modules`. Empty outside any submodule."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    path = list(stack.values())[-1][0] if stack else ""
    words = re.findall(r"\w+", path)[2:]  # of L['self'].layers._modules['0']
    return ".".join(word for word in words if word != "_modules")


def _sizes(shape: tuple) -> tuple[Any, ...]:
    return tuple(map(example, shape))


def _on_meta(fake: torch.Tensor) -> torch.Tensor | None:
    """Lay a tensor out as it is in the call that is compiled, unless that depends on data."""
    shape, strides, (offset,) = map(_sizes, (fake.shape, fake.stride(), (fake.storage_offset(),)))
    if not all(shape) or None in (*strides, offset):
        return None
    last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    with without_fake_mode():
        storage = torch.empty(offset + last + 1, dtype=fake.dtype, device="meta")
        return storage.as_strided(shape, strides, offset)
