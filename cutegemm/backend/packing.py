"""Three projections of one input, as attention's queries, keys and values, in one launch."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch.fx import Node

from cutegemm.backend.checkpoints import POLICY, REGION
from cutegemm.backend.editor import Editor
from cutegemm.backend.entries import arguments_of
from cutegemm.backend.nodes import (
    CAST,
    aten,
    identity,
    is_backward,
    is_contiguous,
    is_transpose,
    same_shape,
    source,
    value,
    with_reshapes,
)
from cutegemm.backend.strides import takes_any_strides
from cutegemm.kernels.gemm.signature import JOINED
from cutegemm.ops.joined_linear import JoinedLinear

ops = torch.ops.cutegemm
JOINED_LINEAR = getattr(ops, JoinedLinear.name).default
LEAST_BLOCK = 256  # columns that divide every projection, unless they are equal


def find_projections(calls: Iterable[Node]) -> list[list[Node]]:
    groups: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for call in sorted(calls):
        if call.target is ops.gemm.default and not is_backward(call) and _is_projection(call):
            key = identity(source(call)), call.meta.get(REGION), call.meta.get(POLICY)
            groups[key].append(call)
    threes = (group[:JOINED] for group in groups.values() if len(group) >= JOINED)
    return [calls for calls in threes if _has_wide_blocks(calls) and _has_heads(calls)]


def _has_heads(calls: Sequence[Node]) -> bool:
    return any(value(form).dim() >= 4 for call in calls for form in with_reshapes(call))


def _has_wide_blocks(calls: Sequence[Node]) -> bool:
    """The kernel cuts the weights into equal blocks, and no tile is wider than one of those."""
    widths = [value(call).shape[1] for call in calls]
    return math.gcd(*widths) >= min(LEAST_BLOCK, max(widths))


def pack(calls: Sequence[Node]) -> Node:
    """Replace the calls by columns of one, and return that."""
    editor, widths = Editor(calls[0], place=calls[0]), [value(call).shape[1] for call in calls]
    biases = [arguments_of(call)["bias"] for call in calls]
    if any(biases):
        like = {"dtype": value(calls[0]).dtype, "device": value(calls[0]).device}
        pairs = zip(biases, widths, strict=True)
        biases = [x or editor.call(aten.full.default, [width], 0, **like) for x, width in pairs]
    result = editor.call(JOINED_LINEAR, source(calls[0]), *map(_weight, calls), *biases)
    bounds = itertools.pairwise([0, *itertools.accumulate(widths)])
    for call, (start, end) in zip(calls, bounds, strict=True):
        editor.replace(call, editor.call(aten.slice.Tensor, result, 1, start, end))
    return result


def _weight(call: Node) -> Node:
    return source(arguments_of(call)["b"])


def _is_projection(call: Node) -> bool:
    """Whether the call is a plain layer whose result may have any strides."""
    arguments, result = arguments_of(call), value(call)
    return (
        (arguments["c"], arguments["activation"], arguments["alpha"]) == (None, None, 1)
        and is_transpose(arguments["b"])
        and all(isinstance(size, int) and size % 8 == 0 for size in value(arguments["b"]).shape)
        and all(
            _is_input(node) and value(node).dtype == result.dtype and is_contiguous(node)
            for node in filter(None, (_weight(call), arguments["bias"]))
        )
        and same_shape([value(_weight(call)).storage_offset() % 8], [0])
        and takes_any_strides(call)
    )


def _is_input(node: Node) -> bool:
    """So it cannot depend on another of the projections."""
    return (source(node) if node.target is CAST else node).op == "placeholder"
