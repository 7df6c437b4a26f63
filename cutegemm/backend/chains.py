"""Compiles the pointwise nodes that follow a call into its epilogue, whatever they compute.

In the forward pass that is an activation that is not built in. In the backward pass it is an
activation's or a gate's derivative, and the sum that makes a bias's gradient.
"""

import operator
import re
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node

from cutegemm.backend.chain_writer import ChainWriter, Unfit
from cutegemm.backend.checkpoints import is_recomputed, may_join
from cutegemm.backend.editor import Editor, erase_unused
from cutegemm.backend.entries import arguments_of
from cutegemm.backend.nodes import (
    CAST,
    aten,
    before_reshapes,
    identity,
    is_backward,
    is_pointwise,
    is_reshape,
    is_transpose,
    is_view,
    readers,
    same_shape,
    source,
    value,
    with_reshapes,
)
from cutegemm.ops.alignment import example
from cutegemm.ops.chained_gemm import MOST_OUTPUTS, MOST_SUMMED_DEPTH

# A reduction keeps K from being split, which only a result with so many elements does not miss.
REDUCED_ELEMENTS = 2**21


def fuse_chain(call: Node) -> Node:
    """Return the call that remains. The graph must be in topological order."""
    try:
        reached = _reach(ChainWriter.after(call), call)
        outputs = _choose_outputs(call, reached)
        writer = ChainWriter.after(call)  # anew, to load only what the outputs need
        total = _column_sum(call, outputs)
        names = [writer.express(node) for node in outputs]
        if re.search(r"\b(lt|le|gt|ge|eq|ne)\(", writer.text()):  # as on an overflow to infinity
            writer = ChainWriter.after(call, rounded=True)
            names = [writer.express(node) for node in outputs]
        saved = _saved_activation(call, writer) if len(outputs) == 1 else None
        names += [saved[1]] if saved else []
        editor = Editor(call, place=max(outputs))
        fused = writer.call(editor, names, "column sums" if total else None)
    except Unfit:
        return call
    if total:
        partials = editor.item(fused, len(names))
        editor.replace(total, editor.call(aten.sum.dim_IntList, partials, [0]))
    if saved:
        _read_instead(saved[0], editor.item(fused, 1))
    for index, node in sorted(enumerate(outputs), key=lambda pair: pair[1], reverse=True):
        editor.replace(node, editor.item(fused, index))
    return fused


def _reach(writer: ChainWriter, call: Node) -> set[Node]:
    """Find the nodes of the call's pass that an epilogue could compute."""
    reached, pending = {call}, readers(call)
    while pending:
        if (node := pending.pop()) not in reached and writer.can_express(node):
            reached.add(node)
            pending += readers(node)
    return reached


def _choose_outputs(call: Node, reached: set[Node]) -> list[Node]:
    """List what has to be stored. Raises Unfit unless that spares Inductor a whole kernel."""
    dtype = value(call).dtype
    steps = {call}
    for node in sorted(reached, reverse=True):  # all that leads to a value of the call's type
        is_end = value(node).dtype == dtype and not is_reshape(node)
        if is_end or any(user in steps for user in node.users):
            steps.add(node)
    outputs = {before_reshapes(x) for x in steps if not steps.issuperset(readers(x))}
    ends = outputs - {call}
    if any(len(x.users) > len(readers(x)) and before_reshapes(x) not in outputs for x in steps):
        outputs.add(call)  # the backward pass computes the steps again, from this
    outside = {user for x in ends for form in with_reshapes(x) for user in readers(form)} - steps
    if (
        not any(x.target is not CAST and not is_reshape(x) for x in steps - {call})
        or len(outputs) > MOST_OUTPUTS
        or any(value(x).dtype != dtype for x in outputs)
        or any((is_pointwise(x) or x.target is CAST) and not is_reshape(x) for x in outside)
        or not all(may_join(call, end, call in outputs) for end in ends)
        or not ends
    ):
        raise Unfit
    return sorted(outputs, reverse=True)


def _saved_activation(call: Node, writer: ChainWriter) -> tuple[Node, str] | None:
    """Find the activation that a derivative's chain can make again, and the formula for it.

    The forward pass saves it only for the gradient of the weight that `call` multiplies by. Made
    again from the input that the chain loads anyway, it takes no memory between the passes.
    """
    for load, name in writer.loaded().items():
        if not (is_backward(call) and load.target is operator.getitem and load.args[1] == 1):
            continue
        first = source(load)
        result = next((x for x in first.users if x.args[1] == 0), None)
        if first.target is not torch.ops.cutegemm.gemm_keeping.default or is_recomputed(first):
            continue
        rows = identity(source(call))
        products = _backward_readers(result) if result else []
        if result and products and all(_multiplies(each, rows) for each in products):
            return result, f"{arguments_of(first)['activation']}({name})"
    return None


def _backward_readers(node: Node) -> list[Node]:
    """List what reads a forward value in the backward pass, directly or through views."""
    views = [user for user in node.users if is_view(user)]
    own = [user for user in node.users if is_backward(user) and not is_view(user)]
    return own + [reader for view in views for reader in _backward_readers(view)]


def _multiplies(product: Node, rows: Hashable) -> bool:
    if product.target is not torch.ops.cutegemm.gemm.default:
        return False
    operands = (source(x) if is_transpose(x) else x for x in product.all_input_nodes[:2])
    return rows in map(identity, operands)


def _read_instead(old: Node, new: Node) -> None:
    """Give the products of the backward pass `new`, where they read a view of `old`."""
    for product in _backward_readers(old):
        editor = Editor(product, place=product)
        for operand in product.all_input_nodes[:2]:
            matrix = source(operand) if is_transpose(operand) else operand
            if before_reshapes(matrix) is old:
                same = editor.viewed(new, value(matrix).shape)
                product.replace_input_with(
                    operand, same if matrix is operand else editor.transposed(same)
                )
                erase_unused(operand)


def _column_sum(call: Node, outputs: list[Node]) -> Node | None:
    """Find a sum over all the rows of an output, and move that output to the front."""
    rows, columns = value(call).shape
    is_short = (example(value(source(call)).shape[1]) or 0) <= MOST_SUMMED_DEPTH
    if not (is_backward(call) and is_short and (example(rows) or 0) * columns >= REDUCED_ELEMENTS):
        return None
    for output in outputs:
        for form in with_reshapes(output):
            rank = value(form).dim()
            for user in form.users:
                dimensions: Any = user.args[1] if user.target is aten.sum.dim_IntList else None
                is_over_rows = sorted(i % rank for i in dimensions or ()) == [*range(rank - 1)]
                if dimensions and is_over_rows and same_shape(value(form).shape[-1:], [columns]):
                    if value(user).dtype != torch.float64:
                        outputs.insert(0, outputs.pop(outputs.index(output)))
                        return user
    return None
