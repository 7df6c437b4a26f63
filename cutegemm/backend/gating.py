"""`activation(x @ w_gate.T) * (x @ w_up.T)`, from two products or from the halves of one."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cutegemm.backend.activations import Activation, find_activations
from cutegemm.backend.checkpoints import may_join
from cutegemm.backend.editor import Editor
from cutegemm.backend.nodes import (
    SPLITS,
    after_reshapes,
    aten,
    identity,
    is_backward,
    is_contiguous,
    readers,
    same_shape,
    sole_reader,
    source,
    value,
)
from cutegemm.backend.products import WITH_ADDEND, factors
from cutegemm.backend.strides import takes_any_strides
from cutegemm.torch_private import is_erased

ops = torch.ops.cutegemm


class Branch(NamedTuple):
    """A product with no addend but a bias, or half of its columns."""

    product: Node
    result: Node
    columns: tuple[int, int] | None = None

    def weight(self, editor: Editor) -> Node:
        whole = editor.transposed(factors(self.product)[1])
        return editor.call(aten.slice.Tensor, whole, 0, *self.columns) if self.columns else whole

    def bias(self, editor: Editor) -> Node | None:
        whole = source(self.product) if self.product.target in WITH_ADDEND else None
        return (
            editor.call(aten.slice.Tensor, whole, 0, *self.columns)
            if whole and self.columns
            else whole
        )


class GatedPair(NamedTuple):
    gate: Branch
    up: Branch
    activation: Activation
    result: Node

    def is_differentiated(self) -> bool:
        """Whether the backward pass reads either product, or anything short of the result."""
        parts = (*self.activation.steps, after_reshapes(self.activation.result), self.up.result)
        return any(is_backward(user) for part in parts for user in part.users)

    def fuse(self) -> Node:
        """Replace the nodes by one call, and return it."""
        editor = Editor(self.gate.product, place=self.result)
        x = factors(self.gate.product)[0]
        weights = [branch.weight(editor) for branch in self[:2]]
        arguments = (x, *weights, self.activation.name, *(each.bias(editor) for each in self[:2]))
        if self.is_differentiated():
            olds = self.result, self.gate.result, self.up.result
            return editor.fuse(ops.gated_linear_keeping.default, arguments, *olds)
        return editor.fuse(ops.gated_linear.default, arguments, self.result)


def find_gated_pairs(products: Sequence[Node]) -> Iterator[GatedPair]:
    """The caller may fuse each pair as it is found."""
    bare = [node for node in products if _has_only_a_bias(node) and not is_backward(node)]
    branches = {branch.result: branch for node in bare for branch in _branches(node)}
    for gate in branches.values():
        if is_erased(gate.result):
            continue
        for activation in find_activations(gate.result):
            activated = after_reshapes(activation.result)
            result = sole_reader(activated)
            if result is None or result.target is not aten.mul.Tensor:
                continue
            others = [node for node in result.all_input_nodes if node is not activated]
            up = branches.get(others[0]) if others else None
            if up and _is_pair(pair := GatedPair(gate, up, activation, result)):
                yield pair
                break


def _has_only_a_bias(product: Node) -> bool:
    if product.target not in WITH_ADDEND:
        return True
    return not product.kwargs and same_shape(value(source(product)).shape, value(product).shape[1:])


def _is_pair(pair: GatedPair) -> bool:
    gate, up, result = pair.gate, pair.up, value(pair.result)
    (x, w_gate), (other_x, w_up) = factors(gate.product), factors(up.product)
    halves = gate.columns is not None or up.columns is not None
    terms = pair.result.all_input_nodes
    return (
        up is not gate
        and (up.product is gate.product or not halves)
        and identity(x) == identity(other_x)
        and same_shape(value(w_gate).shape, value(w_up).shape)
        and pair.activation.is_sole_reader()
        and sole_reader(up.result) is pair.result
        and all(same_shape(value(term).shape, result.shape) for term in terms)
        and result.dtype == value(x).dtype
        and is_contiguous(pair.result)
        and all(may_join(x.product, pair.result, pair.is_differentiated()) for x in (gate, up))
        and (not halves or all(takes_any_strides(x.result) for x in (gate, up)))
    )


def _branches(product: Node) -> list[Branch]:
    whole = after_reshapes(product)
    columns = value(product).shape[1]
    if not isinstance(columns, int) or not same_shape(value(whole).shape[-1:], [columns]):
        return [Branch(product, whole)]
    split = sole_reader(whole)
    parts = list((split if split and split.target in SPLITS else whole).users)
    halves = [(0, columns // 2), (columns // 2, columns)]
    ranges = [_columns(part) for part in parts]
    is_halved = columns % 2 == 0 and ranges in (halves, halves[::-1])
    if not is_halved or len(whole.users) != len(readers(whole)):
        return [Branch(product, whole)]
    return [Branch(product, part, own) for part, own in zip(parts, ranges, strict=True)]


def _columns(part: Node) -> tuple[int, int] | None:
    """Which columns of its input a slice, or a piece of a split, holds."""
    is_piece = part.target is operator.getitem and source(part).target in SPLITS
    if not is_piece and part.target is not aten.slice.Tensor:
        return None
    whole: Any = value(source(source(part) if is_piece else part))
    own = value(part)
    start, width = own.storage_offset() - whole.storage_offset(), own.shape[-1]
    alike = same_shape(own.shape[:-1], whole.shape[:-1]) and same_shape(own.stride()[-1:], [1])
    known = isinstance(start, int) and isinstance(width, int)
    return (start, start + width) if alike and known else None
