"""An adapter's thin products, which read a whole activation or gradient to make very little.

Their time is that of reading it. So nothing should scale or widen it first.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from cutegemm.backend.editor import Editor
from cutegemm.backend.nodes import (
    CAST,
    aten,
    before_reshapes,
    is_contiguous,
    is_reshape,
    is_transpose,
    source,
    value,
)
from cutegemm.backend.products import factors

MM = aten.mm.default
MOST_RANK = 256
IN_THIRDS = "cutegemm_in_thirds"  # a key of `Node.meta`, on a call that is made here


def is_scaling(node: Node) -> bool:
    return node.target is aten.mul.Tensor and isinstance(node.args[1], int | float)


def simplify_thin_products(graph: Graph, parts: Iterable[Node]) -> None:
    """`parts` are the origins of the tails, which tell an adapter's products from the others."""
    thin, own = {*parts}, []
    for product in graph.find_nodes(op="call_function", target=MM):
        if product in thin or thin.intersection(map(origin, factors(product))):
            own.append(product)
            thin.add(product)
    for product in own:
        rows, columns = value(product).shape
        if isinstance(columns, int) and columns <= MOST_RANK:
            _simplify(product, wide=0)
        elif isinstance(rows, int) and rows <= MOST_RANK:
            _simplify(product, wide=1)


def origin(node: Node) -> Node:
    """Look through views and casts."""
    is_form = is_reshape(node) or is_transpose(node) or node.target is CAST
    return origin(source(node)) if is_form else node


def _simplify(product: Node, wide: int) -> None:
    """Move a factor from the wide operand to the result, and leave that operand in bfloat16."""
    operands, editor = list(factors(product)), Editor(product, place=product)
    is_turned = is_transpose(operands[wide])
    matrix = source(operands[wide]) if is_turned else operands[wide]
    last, scale = matrix, 1.0
    while is_reshape(last) or is_scaling(last) or _widens(last) or _narrows_back(last):
        factor: Any = last.args[1] if is_scaling(last) else 1.0
        last, scale = source(last), scale * factor
    dtype = value(product).dtype
    splits = value(last).dtype != dtype
    # In float16 the product alone might overflow, or underflow, where the scaled one does not.
    if last is matrix or dtype == torch.float16 or not is_contiguous(last):
        return
    last = editor.viewed(last, value(matrix).shape)
    operands[wide] = editor.transposed(last) if is_turned else last
    if not splits:
        result = editor.call(MM, *operands)
    else:
        result = _in_thirds(operands, 1 - wide, editor)
    editor.replace(product, result if scale == 1 else editor.call(aten.mul.Tensor, result, scale))


def _in_thirds(operands: list[Node], dim: int, editor: Editor) -> Node:
    """Multiply bfloat16 by a float32 `operands[dim]`, as three parts that lie side by side."""
    shape = [value(operand).shape[i] for i, operand in enumerate(operands)]
    rest, parts = operands[dim], []
    for _ in range(3):
        parts.append(_leading_bits(rest, editor))
        rest = editor.call(aten.sub.Tensor, rest, parts[-1])
    operands[dim] = editor.cast(editor.call(aten.cat.default, parts, dim), torch.bfloat16)
    fields = *operands, None, None, None, 1.0, 1.0, torch.float32
    thirds = editor.call(torch.ops.cutegemm.gemm.default, *fields)
    thirds.meta[IN_THIRDS] = True
    thirds = editor.viewed(thirds, [*shape[:dim], 3, *shape[dim:]])
    return editor.call(aten.sum.dim_IntList, thirds, [dim])


def _widens(node: Node) -> bool:
    is_float32 = node.target is CAST and node.args[1] == torch.float32
    return is_float32 and value(source(node)).dtype == torch.bfloat16


def _narrows_back(node: Node) -> bool:
    """Whether autocast undoes what peft has done for a float32 adapter."""
    is_bfloat16 = node.target is CAST and node.args[1] == torch.bfloat16
    return is_bfloat16 and _widens(before_reshapes(source(node)))


def _leading_bits(x: Node, editor: Editor) -> Node:
    """Cut a float32 to bfloat16's bits by a mask. Inductor would drop a cast there and back."""
    bits = editor.call(
        aten.bitwise_and.Scalar, editor.call(aten.view.dtype, x, torch.int32), -(2**16)
    )
    return editor.call(aten.view.dtype, bits, torch.float32)
