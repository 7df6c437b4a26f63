"""RMSNorm, however a model writes it, where it needs no gradient.

Between two large products it needs no pass of its own (the idea is CODA's). The first also stores
its result times the norm's weight, and leaves each row's sums of squares. The second multiplies its
rows by the reciprocal root, which commutes with the product.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from cutegemm.backend.chain_writer import ChainWriter, Unfit
from cutegemm.backend.chains import REDUCED_ELEMENTS
from cutegemm.backend.editor import Editor, erase_unused
from cutegemm.backend.entries import arguments_of
from cutegemm.backend.nodes import (
    CAST,
    aten,
    before_reshapes,
    is_contiguous,
    is_reshape,
    same_shape,
    source,
    value,
    with_reshapes,
)
from cutegemm.backend.packing import JOINED_LINEAR
from cutegemm.ops.alignment import example
from cutegemm.ops.product import DTYPES, INPUT_DTYPES

ops = torch.ops.cutegemm


class RmsNorm(NamedTuple):
    x: Node
    weight: Node
    eps: float
    result: Node


def find_rms_norms(graph: Graph) -> list[RmsNorm]:
    """One that is differentiated does not match, since its steps have further readers."""
    roots = graph.find_nodes(op="call_function", target=aten.rsqrt.default)
    return [*filter(None, map(_match, roots))]


def _match(root: Node) -> RmsNorm | None:
    """Match `x * rsqrt(mean(x ** 2, -1) + eps) * weight` in float32, with its casts."""
    chain = [root]
    for targets in (
        (aten.add.Tensor, aten.add.Scalar),
        (aten.mean.dim,),
        (aten.pow.Tensor_Scalar,),
    ):
        chain.append(source(chain[-1]))
        if chain[-1].target not in targets or chain[-1].kwargs or len(chain[-1].users) != 1:
            return None
    _, add, mean, square = chain
    wide, rank = source(square), value(square).dim()
    if not (
        wide.target is CAST
        and (value(source(wide)).dtype, value(wide).dtype)
        in ((x, torch.float32) for x in INPUT_DTYPES)
        and square.args[1] == 2
        and mean.args[1:] in (([-1], True), ([rank - 1], True))
        and isinstance(add.args[1], float)
        and is_contiguous(x := source(wide))
    ):
        return None
    scaled = _only_user(root, aten.mul.Tensor)
    others = scaled and [each for each in scaled.all_input_nodes if each is not root]
    if not (scaled and others and (others[0] is x or others[0].args == wide.args)):
        return None
    normal = _only_user(scaled, CAST) or scaled
    if not (weighted := _only_user(normal, aten.mul.Tensor)) or len(weighted.all_input_nodes) != 2:
        return None
    (weight,) = set(weighted.all_input_nodes) - {normal}
    result, own = weighted, value(weight)
    if value(result).dtype != value(x).dtype:
        result = _only_user(weighted, CAST) or weighted
    is_row = (
        torch.is_tensor(own) and same_shape(own.shape, value(x).shape[-1:]) and own.dtype in DTYPES
    )
    kept = {value(normal).dtype, value(result).dtype} <= {value(x).dtype, torch.float32}
    if not (is_row and kept and value(result).dtype == value(x).dtype and is_contiguous(result)):
        return None
    return RmsNorm(x, weight, add.args[1], result)


def _only_user(node: Node, target: Any) -> Node | None:
    user = next(iter(node.users), None)
    return user if user and len(node.users) == 1 and user.target is target else None


def fuse_across_products(norm: RmsNorm) -> dict[Node, Node]:
    """Return the calls that have been replaced, each with its successor."""
    first, shape = before_reshapes(norm.x), value(norm.x).shape
    seconds = [x for form in with_reshapes(norm.result) for x in form.users if not is_reshape(x)]
    if not (
        first.target is ops.gemm.default
        # In float16 the weighted values might overflow before they are normalised.
        and value(first).dtype == torch.bfloat16
        and (example(value(first).numel()) or 0) >= REDUCED_ELEMENTS
        and same_shape(value(first).shape[1:], shape[-1:])
        and _is_independent(norm.weight)
        and all(_reads_as_rows(x, norm.result) for x in seconds)
    ):
        return {}
    try:
        writer = ChainWriter.after(first)
        names = [own := writer.express(first), writer.multiplied(own, norm.weight)]
        for second in seconds:
            if second.target is not JOINED_LINEAR:
                ChainWriter.after(second)  # only to see that it can be done
    except Unfit:
        return {}
    editor = Editor(first, place=first)
    replaced = {first: (fused := writer.call(editor, names, "sums of squares"))}
    result, weighted, partials = (editor.item(fused, i) for i in range(3))
    total = editor.call(aten.sum.dim_IntList, partials, [0])
    mean = editor.call(aten.add.Tensor, editor.call(aten.div.Tensor, total, shape[-1]), norm.eps)
    scale = editor.call(aten.unsqueeze.default, editor.call(aten.rsqrt.default, mean), 1)
    for second in seconds:
        replaced[second] = _scale_rows(second, weighted, scale)
    editor.replace(first, result)
    return replaced


def fuse_alone(norm: RmsNorm) -> Node | None:
    """Use the library's kernel between two of its products: it starts while the first one ends."""
    readers = (x for form in with_reshapes(norm.result) for x in form.users if not is_reshape(x))
    if not all(str(x.target).startswith("cutegemm.") for x in (before_reshapes(norm.x), *readers)):
        return None
    arguments = norm.x, norm.weight, None, None, norm.eps, False, None
    return Editor(norm.result, place=norm.result).fuse(ops.norm.default, arguments, norm.result)


def _is_independent(node: Node) -> bool:
    """Whether it is an input, or is made of one alone, as `1 + weight` is."""
    inputs = node.all_input_nodes
    return node.op == "placeholder" or (len(inputs) == 1 and _is_independent(inputs[0]))


def _reads_as_rows(call: Node, normal: Node) -> bool:
    if call.target not in (ops.gemm.default, ops.gated_linear.default, JOINED_LINEAR):
        return False
    rows, *others = (x for x in call.args if isinstance(x, Node))
    is_whole = same_shape(value(rows).shape[1:], value(normal).shape[-1:])
    return is_whole and [
        before_reshapes(x) is before_reshapes(normal) for x in (rows, *others)
    ] == [True, *[False] * len(others)]


def _scale_rows(call: Node, rows: Node, scale: Node) -> Node:
    old_rows, editor = source(call), Editor(call, place=call)
    call.update_arg(0, rows)
    erase_unused(old_rows)
    if call.target is JOINED_LINEAR:
        return editor.fuse(call.target, [*(arguments_of(call) | {"t0": scale}).values()], call)
    writer = ChainWriter.after(call, row_scale=scale)
    fused = writer.call(editor, [writer.express(call)], None)
    editor.replace(call, editor.item(fused, 0))
    return fused
