"""Puts the library's attention in the place of torch's, in the graph that Dynamo has captured.

There it is still one call, with its mask as the model made it. By the joint graph torch has chosen
a kernel, and has padded the mask and turned it into floats for that kernel.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from cutegemm.backend import products
from cutegemm.backend.entries import layer_of
from cutegemm.backend.nodes import example_value, same_shape
from cutegemm.backend.report import GraphReport, Left
from cutegemm.kernels.attention.spec import MAX_WIDTH
from cutegemm.kernels.parts.hardware import dtype_name
from cutegemm.ops.alignment import example
from cutegemm.ops.attention import attention
from cutegemm.ops.product import INPUT_DTYPES
from cutegemm.torch_private import FakeTensor

PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
WIDTHS = range(8, MAX_WIDTH + 1, 8)
ALL = slice(None)
VIEWS = (operator.getitem, "expand", "reshape", "size")


def take_attention(module: GraphModule, report: GraphReport, any_device: bool) -> None:
    """A checkpointed region, or a branch, is a graph of its own inside `module`."""
    for part in module.modules():
        if not isinstance(part, GraphModule):
            continue
        for node in part.graph.find_nodes(
            op="call_function", target=F.scaled_dot_product_attention
        ):
            arguments = dict(zip(PARAMETERS, node.args, strict=False)) | node.kwargs
            if reason := _refusal(node, arguments, any_device):
                q, k = (example_value(arguments[name]).shape for name in PARAMETERS[:2])
                shape = tuple(map(example, (q[-2], k[-2], q[-1])))
                report.left.append(Left(layer_of(node), False, shape, f"attention: {reason}"))
            else:
                _replace(node, arguments)
        part.recompile()


def _refusal(node: Node, arguments: dict[str, Any], any_device: bool) -> str | None:
    q, k, v, mask = (example_value(arguments.get(name)) for name in PARAMETERS[:4])
    if any(type(x) is not FakeTensor or x.is_nested for x in (q, k, v, mask) if x is not None):
        return "an operand is nested, or a subclass of Tensor"
    if any(isinstance(x, Node) for name, x in arguments.items() if name not in PARAMETERS[:4]):
        return "its scale or another setting is known only at run time"
    if arguments.get("dropout_p"):
        return "it has dropout"
    if (dtype := example_value(node).dtype) not in INPUT_DTYPES:
        return f"its operands are {dtype_name(dtype)}: use bfloat16, float16 or autocast"
    if not (q.dim() == k.dim() == 4 and same_shape(k.shape[:3], v.shape[:3])):
        return "its operands are not (batch, heads, length, width), with k and v alike"
    if any(example(size) is None for x in (q, k) for size in x.shape):
        return "a size depends on data"
    if not all(int(x.shape[3]) in WIDTHS for x in (q, v)):  # which fixes a dynamic width
        return f"its heads' width is no multiple of 8 up to {WIDTHS[-1]}"
    if mask is not None and mask.dtype != torch.bool:
        return "its mask is added, which is slow here: pass a boolean one"
    return None if any_device else products.unusable(q.device)


def _replace(node: Node, arguments: dict[str, Any]) -> None:
    query, *pair = (arguments.pop(name) for name in PARAMETERS[:3])
    originals = [_before_repeating(x, node) for x in pair]
    has_every_head = same_shape(example_value(query).shape[1:2], example_value(pair[0]).shape[1:2])
    if (
        has_every_head
        and all(originals)
        and same_shape(*(example_value(x).shape[:3] for x in originals))
    ):
        pair = originals
    strides = [example(stride) or 0 for stride in example_value(node).stride()]
    order = tuple(sorted(range(4), key=lambda mode: -strides[mode]))
    if all(map(_is_copied_anyway, node.users)):
        order = ()
    node.target, node.args = _attend, (order, query, *pair)
    node.kwargs = arguments | {"enable_gqa": True}


def _attend(order: tuple[int, ...], q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """What follows was traced with torch's strides. `order` lists them, the slowest first."""
    out = attention(q, k, v, **options)
    if not order:
        return out
    return out.permute(order).contiguous().permute([order.index(mode) for mode in range(4)])


def _is_copied_anyway(reader: Node) -> bool:
    """Whether the reader makes the result contiguous, whatever its strides."""
    if reader.target in ("transpose", "permute"):
        return all(map(_is_copied_anyway, reader.users))
    return reader.target == "contiguous" and len(reader.args) + len(reader.kwargs) == 1


def _before_repeating(node: Node, reader: Node) -> Node | None:
    """Undo transformers' `x[:, :, None].expand(...).reshape(...)`, which copies a head of keys."""
    chain = [node]
    for target in ("reshape", "expand", operator.getitem):
        if chain[-1].target != target:
            return None
        chain.append(chain[-1].all_input_nodes[0])
    repeated, expanded, _, original = (example_value(x).shape for x in chain)
    if len(original) != 4 or len(expanded) != 5 or not _nothing_writes(node, reader):
        return None
    batch, heads, length, width = original
    is_repeat = (
        chain[2].args[1] in ((ALL, ALL, None), (ALL, ALL, None, ALL, ALL))
        and same_shape(expanded, (batch, heads, expanded[2], length, width))
        and same_shape(repeated, (batch, heads * expanded[2], length, width))
    )
    return chain[3] if is_repeat else None


def _nothing_writes(start: Node, end: Node) -> bool:
    """Whether only views come between two nodes. This graph may still write in place."""
    node = start.next
    while node is not end and (node.target in VIEWS or node.op == "placeholder"):
        node = node.next
    return node is end
