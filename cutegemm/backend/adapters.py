"""Low-rank adapters: `x @ w + s * (t @ u)` becomes one product, `[x, t] @ [w; s * u]`.

The later passes then see an ordinary layer, and fuse its gate or its residual. Afterwards the
concatenations are taken apart again, so that the kernel reads each part where it lies. The same
happens in the backward pass, where the input's gradient is such a sum too.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from cutegemm.backend.checkpoints import may_join
from cutegemm.backend.editor import Editor, erase_unused
from cutegemm.backend.entries import arguments_of, name_of
from cutegemm.backend.gating import find_gated_pairs
from cutegemm.backend.nodes import (
    CAST,
    aten,
    is_backward,
    is_reshape,
    is_transpose,
    same_shape,
    source,
    value,
)
from cutegemm.backend.products import factors, refusal
from cutegemm.backend.thin import MM, MOST_RANK, is_scaling, origin, simplify_thin_products
from cutegemm.ops.adapted import ADAPTED, TAILS
from cutegemm.ops.product import INPUT_DTYPES
from cutegemm.torch_private import sort_topologically

ADD, LAYERS = aten.add.Tensor, (MM, aten.addmm.default)
JOINS = "cutegemm_joins"  # a key of `Node.meta`, on a concatenation along K


class Tail(NamedTuple):
    left: Node
    right: Node
    scale: float


def join_adapters(graph: Graph, any_device: bool) -> None:
    tails: dict[Node, list[Tail]] = {}
    for thin in graph.find_nodes(op="call_function", target=MM):
        rank = value(factors(thin)[0]).shape[1]
        is_thin = isinstance(rank, int) and 0 < rank <= MOST_RANK and thin not in tails
        if not (is_thin and (found := _sum_after(thin))):
            continue
        last, scale = found
        bases = [x for x in _other_addends(last) if _is_base(x, thin, last, any_device)]
        if bases:
            base = min(bases, key=lambda x: len(tails.get(x, ())))
            tails.setdefault(base, []).append(Tail(*factors(thin), scale))
            _drop_addend(last)
    if not tails:
        return
    parts = {origin(x) for own in tails.values() for tail in own for x in tail[:2]}
    layers = [x for x in graph.nodes if x.target in LAYERS and not refusal(x, any_device, True)]
    for pair in list(find_gated_pairs(layers)):
        own = {x: tails.pop(x, []) for x in dict.fromkeys(branch.product for branch in pair[:2])}
        if any(own.values()):
            _extend(own)
    for base, own_tails in tails.items():
        _extend({base: own_tails})
    sort_topologically(graph)
    graph.eliminate_dead_code()
    simplify_thin_products(graph, parts)


def _passes_on(node: Node) -> bool:
    """Whether a node holds its input's values in the same order, at most rounded."""
    is_float = node.target is CAST and node.args[1] in (*INPUT_DTYPES, torch.float32)
    return is_float or is_reshape(node)


def _is_sum(node: Node) -> bool:
    terms = node.all_input_nodes
    is_plain = node.target is ADD and len(terms) == 2 and not node.kwargs
    return is_plain and all(
        same_shape(getattr(value(x), "shape", [-1]), value(node).shape) for x in terms
    )


def _sum_after(thin: Node) -> tuple[Node, float] | None:
    """Follow a product to a sum. Return the form in which it enters that, and its factor."""
    last, scale = thin, 1.0
    while len(last.users) == 1:
        (user,) = last.users
        if _is_sum(user):
            return last, scale
        if not (_passes_on(user) or is_scaling(user)):
            break
        factor: Any = user.args[1] if is_scaling(user) else 1.0
        last, scale = user, scale * factor
    return None


def _other_addends(node: Node) -> Iterator[Node]:
    """Yield the rest of the sum that a node goes into, nearest first, where it has one reader."""
    while len(node.users) == 1:
        (user,) = node.users
        if not (_is_sum(user) or _passes_on(user)):
            return
        for other in user.all_input_nodes:
            if other is not node and torch.is_tensor(value(other)):
                yield from _addends(other)
        node = user


def _addends(node: Node) -> Iterator[Node]:
    if len(node.users) == 1 and (_is_sum(node) or _passes_on(node)):
        for term in node.all_input_nodes if _is_sum(node) else [source(node)]:
            yield from _addends(term)
    elif len(node.users) == 1:
        yield node


def _is_base(node: Node, thin: Node, last: Node, any_device: bool) -> bool:
    if node.target not in LAYERS or node.kwargs:
        return False
    depth, rank = (value(factors(x)[0]).shape[1] for x in (node, thin))
    is_alike = same_shape(value(node).shape, value(thin).shape) and isinstance(depth, int)
    same_pass = is_backward(node) == is_backward(thin) and may_join(node, last)
    # peft keeps adapters in float32. Those are rounded, which only bfloat16 has the range for.
    has_range = value(node).dtype in (value(thin).dtype, torch.bfloat16)
    return (
        is_alike
        and depth > rank
        and same_pass
        and has_range
        and not refusal(node, any_device, True)
    )


def _drop_addend(addend: Node) -> None:
    """Take a term out of its sum. It stays in the graph, with no reader."""
    (add,) = addend.users
    (other,) = (x for x in add.all_input_nodes if x is not addend)
    for user in list(add.users):
        if user.target is CAST and user.args[1] == value(other).dtype:
            user.replace_all_uses_with(other)
            add.graph.erase_node(user)
    if add.users:
        add.replace_all_uses_with(Editor(add, place=add).cast(other, value(add).dtype))
    add.graph.erase_node(add)


def _extend(bases: dict[Node, list[Tail]]) -> None:
    """Put tails into their products. A gate and its `up` share one left operand, and so the tails.

    Each has zeros for the other's. What is infinite there would spoil their product anyway.
    """
    first = min(bases)
    editor, dtype = Editor(first, place=first), value(first).dtype
    tails = [(base, tail) for base, own in bases.items() for tail in own]

    def joined(parts: list[Node], dim: int) -> Node:
        return editor.call(aten.cat.default, parts, dim) if len(parts) > 1 else parts[0]

    def continued(head: Node, parts: list[Node], dim: int) -> Node:
        whole = editor.call(aten.cat.default, [head, joined(parts, dim)], dim)
        whole.meta[JOINS] = True
        return whole

    left = continued(factors(first)[0], [editor.cast(x.left, dtype) for _, x in tails], 1)
    for base in bases:
        head, parts = factors(base)[1], []
        by_columns = same_shape(value(head).stride()[:1], [1])  # the tail is laid out alike
        for owner, (_, right, scale) in tails:
            right = editor.transposed(right) if by_columns else right
            if owner is not base:
                right = editor.call(aten.zeros_like.default, right)
            elif scale != 1:
                right = editor.call(aten.mul.Tensor, right, scale)
            parts.append(editor.cast(right, dtype))
        whole = continued(editor.transposed(head) if by_columns else head, parts, int(by_columns))
        base.args = *base.args[:-2], left, editor.transposed(whole) if by_columns else whole


def take_apart(call: Node) -> Node:
    """Have a call read its operands' parts, if they are joined. Return the call that remains."""
    name, editor = name_of(call), Editor(call, place=call)
    if name.removesuffix("_keeping") not in ADAPTED or not source(call).meta.get(JOINS):
        return call
    arguments = [*arguments_of(call).values()]
    count = 2 if name.startswith("gemm") or arguments[2] is None else 3
    pairs: list = [_parts(operand, editor) for operand in arguments[:count]]
    if None in pairs:
        return call
    heads, tails = zip(*pairs, strict=True)
    tails += (None,) * (len(TAILS) - count)
    target = getattr(torch.ops.cutegemm, f"adapted_{name}").default
    adapted = editor.call(target, *heads, *arguments[count:], *tails)
    adapted.meta.update(call.meta, val=value(adapted))
    call.replace_all_uses_with(adapted)
    erase_unused(call)
    return adapted


def _parts(operand: Node, editor: Editor) -> list[Node] | None:
    """Look through transposes, and through the slices that cut a weight into a gate and an up."""
    if operand.meta.get(JOINS):
        return operand.all_input_nodes
    is_view = is_transpose(operand) or operand.target is aten.slice.Tensor
    if not (is_view and (parts := _parts(source(operand), editor))):
        return None
    if is_transpose(operand):
        return [*map(editor.transposed, parts)]
    return [editor.call(aten.slice.Tensor, part, *operand.args[1:]) for part in parts]
