"""Convolutions in inference, each with the batch norm, the residual and the activation after it.

Our results have their channels last. Where the graph was traced otherwise, a copy gives its readers
the strides that they expect. Inductor folds that into them, and our own calls look through it.
"""

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from cutegemm.backend import products
from cutegemm.backend.activations import find_activations
from cutegemm.backend.batch_norms import find_batch_norm
from cutegemm.backend.editor import Editor, erase_unused
from cutegemm.backend.entries import arguments_of, layer_of
from cutegemm.backend.nodes import aten, is_backward, is_contiguous, same_shape, source, value
from cutegemm.backend.report import GraphReport, Left
from cutegemm.kernels.gemm.convolution import FEW_CHANNELS
from cutegemm.kernels.gemm.image import VECTOR, Axis
from cutegemm.kernels.parts.hardware import dtype_name
from cutegemm.ops.alignment import example
from cutegemm.ops.product import INPUT_DTYPES
from cutegemm.ops.windows import parse_window

CLONE = aten.clone.default


def fuse_convolutions(graph: Graph, report: GraphReport, any_device: bool) -> dict[Node, str]:
    """Return the calls, each with its note for the report."""
    trains = graph.find_nodes(op="call_function", target=aten.convolution_backward.default)
    calls = []
    # Backwards, so that of two convolutions that are added the later one does the adding.
    for node in reversed(graph.find_nodes(op="call_function", target=aten.convolution.default)):
        if reason := _refusal(node, bool(trains), any_device):
            weight = value(node.all_input_nodes[1]).shape
            shape = value(node).numel() // max(weight[0], 1), weight[0], math.prod(weight[1:])
            report.left.append(
                Left(layer_of(node), is_backward(node), tuple(map(example, shape)), reason)
            )
        else:
            calls.append(_fuse(node))
    for call in calls:
        _read_channels_last(call)
    return dict.fromkeys(calls, "")


def _refusal(node: Node, trains: bool, any_device: bool) -> str | None:
    arguments: Any = node.args
    x, weight, _, *motion, transposed, _, groups = arguments
    x, weight = value(x), value(weight)
    if groups != 1:
        return "it is a grouped or depthwise convolution"
    if transposed or x.dim() > 4:
        return "it is a transposed convolution, or has three dimensions"
    if x.dtype not in INPUT_DTYPES:
        return f"it is a convolution in {dtype_name(x.dtype)}: use bfloat16, float16 or autocast"
    if trains:
        return "it is a convolution in training, where cuDNN is as fast"
    numbers = [*weight.shape, *(number for each in motion for number in each)]
    if not all(isinstance(n, int) for n in numbers) or not all(map(example, x.shape)):
        return "it is empty, or its window is known only at run time"
    window = parse_window(weight.shape[2:], *motion)
    taps = (1, *weight.shape[2:])[-2:]
    axes = [each.along(Axis.plain(1, 0), n) for each, n in zip(window, taps, strict=True)]
    if weight.shape[1] > FEW_CHANNELS and not all(axis.suits_tma for axis in axes):
        return "its window is too large for TMA, so the input would be copied for each tap"
    return None if any_device else products.unusable(x.device)


def _fuse(node: Node) -> Node:
    given: Any = node.args
    x, weight, bias, *motion = given[:6]
    last, activation = node, None
    statistics: tuple = None, None, None, None, 0.0
    if (norm := find_batch_norm(last)) and _may_end(norm.result, node):
        last, statistics = norm
    if residual := _addend(last):
        (last,) = last.users
    for found in find_activations(last):
        if (
            found.is_sole_reader()
            and not found.is_differentiated()
            and _may_end(found.result, node)
        ):
            last, activation = found.result, found.name
            break

    editor, is_line = Editor(node, place=last), value(node).dim() == 3
    window = parse_window(value(weight).shape[2:], *motion)
    if is_line:
        x, weight, residual = (
            each and editor.call(aten.unsqueeze.default, each, 2) for each in (x, weight, residual)
        )
    arguments = x, weight, *window.fields, bias, *statistics, residual, activation
    call = editor.call(torch.ops.cutegemm.conv.default, *arguments)
    result = editor.call(aten.squeeze.dim, call, 2) if is_line else call
    if not _has_channels_last(last):
        result = editor.call(CLONE, result, memory_format=torch.contiguous_format)
    editor.replace(last, result)
    return call


def _addend(total: Node) -> Node | None:
    """Return the tensor that the only user of `total` adds to it, if it is of the same kind."""
    add = next(iter(total.users), total)
    others = [each for each in add.all_input_nodes if each is not total]
    if len(total.users) > 1 or add.target is not aten.add.Tensor or add.kwargs or len(others) != 1:
        return None
    is_alike = torch.is_tensor(value(others[0])) and _is_alike(others[0], total)
    return others[0] if is_alike and _may_end(add, total) else None


def _is_alike(node: Node, other: Node) -> bool:
    mine, theirs = value(node), value(other)
    return mine.dtype == theirs.dtype and same_shape(mine.shape, theirs.shape)


def _may_end(node: Node, convolution: Node) -> bool:
    """Whether a call's result, or a contiguous copy of it, can stand for the node."""
    has_known_layout = is_contiguous(node) or _has_channels_last(node)
    same_pass = is_backward(node) == is_backward(convolution)
    return _is_alike(node, convolution) and has_known_layout and same_pass


def _has_channels_last(node: Node) -> bool:
    return is_contiguous(node, order=(0, *range(2, value(node).dim()), 1))


def _read_channels_last(call: Node) -> None:
    """Have what computes the input and the residual write them as the call reads them fastest."""
    for position, (name, image) in enumerate(arguments_of(call).items()):
        if name not in ("x", "residual") or image is None or _has_channels_last(image):
            continue
        channels = example(value(image).shape[1]) or 0
        if image.target is CLONE and _has_channels_last(source(image)):
            call.update_arg(position, source(image))
            erase_unused(image)
        elif image.op != "placeholder" and channels > FEW_CHANNELS and channels % VECTOR == 0:
            copy = Editor(call, place=call).call(CLONE, image, memory_format=torch.channels_last)
            call.update_arg(position, copy)
