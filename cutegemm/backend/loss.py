"""Finds a head and its cross-entropy in Dynamo's graph, and puts `linear_cross_entropy` there.

There the loss is still one call. By the joint graph it and its gradient are dozens of nodes.
"""

import inspect
import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from cutegemm.backend import products
from cutegemm.backend.entries import layer_of
from cutegemm.backend.nodes import example_value, same_shape
from cutegemm.backend.report import GraphReport, Left
from cutegemm.ops.alignment import example
from cutegemm.ops.cross_entropy import keeps_logits, linear_cross_entropy
from cutegemm.ops.product import INPUT_DTYPES
from cutegemm.torch_private import FakeTensor

FEWEST_CLASSES = 256  # with fewer, the loss is too small for its further launches to pay
RESHAPES = ("view", "reshape", "flatten", torch.reshape, torch.flatten)
CASTS = ("float", "to", "contiguous")
TANH = ("tanh", torch.tanh, F.tanh)
# What may come between the head and the loss: none of it writes in place.
HARMLESS = (*RESHAPES, *CASTS, *TANH, operator.getitem, operator.truediv, operator.mul)
HARMLESS_NAMES = ("size", "long", "pad", "clone", "sum", "ne", "add", "sub", "_exit_autocast")


class Head(NamedTuple):
    steps: list[Node]  # from the loss's input back to the linear layer
    index: Any  # of the tokens that the loss takes
    softcap: float | None


def take_losses(module: GraphModule, report: GraphReport, any_device: bool) -> None:
    for node in module.graph.find_nodes(op="call_function", target=F.cross_entropy):
        bound = inspect.signature(F.cross_entropy).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        if not (head := _find_head(bound.arguments["input"])):
            continue
        layer = head.steps[-1]
        if reason := _refusal(node, bound.arguments, head, any_device):
            tokens, classes = example_value(head.steps[0]).shape
            shape = tuple(map(example, (tokens, classes, example_value(layer.args[0]).shape[-1])))
            report.left.append(Left(layer_of(layer), False, shape, f"its loss: {reason}"))
            continue
        names = "ignore_index", "reduction", "label_smoothing"
        node.kwargs = {name: bound.arguments[name] for name in names} | {"softcap": head.softcap}
        dtypes = example_value(layer).dtype, example_value(node).dtype
        node.target, node.args = _loss, (dtypes, head.index, bound.arguments["target"], *layer.args)
        node.meta["nn_module_stack"] = layer.meta.get("nn_module_stack", {})
        for step in head.steps:
            module.graph.erase_node(step)
    module.recompile()


def _loss(
    dtypes: tuple,
    index: Any,
    target: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    **settings: Any,
) -> Tensor:
    rows, weight = x[index].to(dtypes[0]).reshape(-1, x.shape[-1]), weight.to(dtypes[0])
    return linear_cross_entropy(rows, weight, target, bias=bias, **settings).to(dtypes[1])


def _find_head(logits: Node) -> Head | None:
    """Walk back through reshapes, casts, a soft cap and a slice of the tokens."""
    steps: list[Node] = []
    index: Any = ...
    softcap, node = None, logits
    while node.target is not F.linear:
        if not node.args or not isinstance(before := node.args[0], Node):
            return None
        new, old = example_value(node), example_value(before)
        if not (torch.is_tensor(old) and same_shape(new.shape[-1:], old.shape[-1:])):
            return None
        is_cast = node.target in CASTS and new.dtype in (old.dtype, torch.float32)
        if node.target is operator.getitem and index is ... and _slices_tokens(node):
            index = node.args[1]
        elif softcap is None and (softcap := _soft_cap(node)):
            steps += node, before
            node = before.all_input_nodes[0]
        elif not (is_cast or (node.target in RESHAPES and index is ...)):
            return None
        if new.device != old.device or (node.target in RESHAPES and new.dtype != old.dtype):
            return None
        steps.append(node)
        node = node.all_input_nodes[0]
    plain = (
        not node.kwargs and example_value(logits).dim() == example_value(node.args[1]).dim() == 2
    )
    return Head([*steps, node], index, softcap) if plain else None


def _slices_tokens(node: Node) -> bool:
    parts: Any = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    reaches_last = ... in parts or len(parts) == example_value(node).dim()
    are_slices = all(part is ... or isinstance(part, slice) for part in parts)
    return are_slices and (not reaches_last or parts[-1] in (..., slice(None)))


def _soft_cap(node: Node) -> float | None:
    """Match `tanh(x / cap) * cap`."""
    tanh, cap = (*node.args, None)[:2]
    if node.target is not operator.mul or not isinstance(cap, int | float) or cap <= 0:
        return None
    if not (isinstance(tanh, Node) and tanh.target in TANH):
        return None
    quotient = tanh.all_input_nodes[0]
    return cap if quotient.target is operator.truediv and quotient.args[1] == cap else None


def _refusal(loss: Node, arguments: dict[str, Any], head: Head, any_device: bool) -> str | None:
    layer, target = head.steps[-1], example_value(arguments["target"])
    operands = [example_value(x) for x in (*layer.args, arguments["target"]) if x is not None]
    (tokens, classes), width = example_value(head.steps[0]).shape, operands[0].shape[-1]
    if any(len(step.users) > 1 for step in head.steps):
        return "something else reads the logits"
    if any(type(x) is not FakeTensor or x.is_nested for x in operands):
        return "an operand is nested, or a subclass of Tensor"
    if example_value(layer).dtype not in INPUT_DTYPES:
        return "the logits are not of 16 bits"
    if target.dtype != torch.int64 or any(
        arguments[x] is not None for x in ("weight", "size_average", "reduce")
    ):
        return "it has weights of classes, probabilities as targets, or a deprecated argument"
    if any(isinstance(arguments[x], Node) for x in ("ignore_index", "label_smoothing")):
        return "a setting is known only at run time"
    if None in map(example, (tokens, classes)) or example(classes) < FEWEST_CLASSES:  # type: ignore[operator]
        return f"a size depends on data, or there are under {FEWEST_CLASSES} classes"
    if len(layer.args) > 2 and layer.args[2] and example_value(layer.args[2]).shape != (classes,):
        return "its bias is no vector"
    if arguments["reduction"] == "none" and example_value(loss).requires_grad:
        if not keeps_logits(*map(example, (tokens, classes, width))):
            return "without a sum, logits this large would have to be computed twice"
    node = layer.next
    while node is not loss:
        name = getattr(node.target, "__name__", node.target)
        if not (node.op == "placeholder" or node.target in HARMLESS or name in HARMLESS_NAMES):
            return f"{name} comes between it and the head, and might write to an operand"
        node = node.next
    return None if any_device else products.unusable(target.device)
