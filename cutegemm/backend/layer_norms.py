"""Puts the library's LayerNorm in the place of torch's, where it stands between two products.

There Inductor has nothing else to fuse with it. Ours starts while the first product ends, and makes
all its gradients in one pass. It is replaced in Dynamo's graph, where it is still one call.
"""

import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from cutegemm.backend import products
from cutegemm.backend.editor import Editor
from cutegemm.backend.entries import arguments_of
from cutegemm.backend.nodes import (
    after_reshapes,
    aten,
    example_value,
    is_contiguous,
    same_shape,
    value,
)
from cutegemm.ops.norms import layer_norm
from cutegemm.ops.product import INPUT_DTYPES
from cutegemm.torch_private import FakeTensor

LAYERS = (F.linear, torch.addmm)
RESHAPES = ("view", "reshape", "contiguous")


def take_layer_norms(module: GraphModule, any_device: bool) -> None:
    for part in module.modules():
        if not isinstance(part, GraphModule):
            continue
        for node in part.graph.find_nodes(op="call_function", target=F.layer_norm):
            bound = inspect.signature(F.layer_norm).bind(*node.args, **node.kwargs)
            bound.apply_defaults()
            x, shape, weight, bias, eps = bound.args
            tensors = [example_value(each) for each in (x, node, weight, bias) if each is not None]
            if (
                all(type(each) is FakeTensor and each.is_contiguous() for each in tensors)
                and {each.dtype for each in tensors} in ({dtype} for dtype in INPUT_DTYPES)
                and isinstance(shape, tuple | list)
                and len(shape) == 1
                and isinstance(eps, float)
                and _follows_layer(x)
                and _feeds_layer(node)
                and (any_device or not products.unusable(tensors[0].device))
            ):
                node.target, node.args, node.kwargs = _normalise, (x, weight, bias, eps), {}
        part.recompile()


def _normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return layer_norm(x, weight, bias, eps=eps)


def _follows_layer(node: Any, may_add: bool = True) -> bool:
    """Whether a product's epilogue can make the node: it adds at most one residual."""
    if not isinstance(node, Node) or node.target in LAYERS:
        return isinstance(node, Node)
    if node.target is operator.add and may_add:
        return any(_follows_layer(x, may_add=False) for x in node.args)
    is_off = node.target is F.dropout and len(node.args) > 2 and not all(node.args[1:3])
    return (is_off or node.target in RESHAPES) and _follows_layer(node.args[0], may_add)


def _feeds_layer(node: Node) -> bool:
    return any(x.target in LAYERS or (x.target in RESHAPES and _feeds_layer(x)) for x in node.users)


def fuse_residual_gradients(graph: Graph) -> None:
    """In the joint graph, have a norm's backward pass add the gradient that goes round the norm."""
    for call in list(graph.nodes):
        if not str(call.target).startswith("cutegemm.norm_backward"):
            continue
        results = {x.args[1]: x for x in call.users if x.target is operator.getitem} or {0: call}
        if 0 not in results or len((own := after_reshapes(results[0])).users) != 1:
            continue
        (add,), arguments = own.users, arguments_of(call)
        others = [x for x in add.all_input_nodes if x is not own]
        if not (add.target is aten.add.Tensor and len(others) == 1 and not add.kwargs):
            continue
        alike = all(
            torch.is_tensor(value(x))
            and same_shape(value(x).shape, value(own).shape)
            and value(x).dtype == value(own).dtype
            and is_contiguous(x)
            for x in (add, *others)
        )
        if alike and others[0] < call and arguments["grad_sum"] is None:
            addend = Editor(call, place=call).viewed(others[0], value(arguments["x"]).shape)
            call.update_arg([*arguments].index("grad_sum"), addend)
            add.replace_all_uses_with(own)
            graph.erase_node(add)
