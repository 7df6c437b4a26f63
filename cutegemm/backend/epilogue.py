"""One product, and as much of what follows it as the kernel's epilogue can do.

The epilogue is `activation(alpha * product + beta * c + bias)`, in that order and no other. Where
the backward pass reads none of it, `* gamma + post_residual` can follow.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from cutegemm.backend.activations import Activation, find_activations
from cutegemm.backend.checkpoints import may_join
from cutegemm.backend.editor import Editor
from cutegemm.backend.entries import arguments_of
from cutegemm.backend.nodes import (
    CAST,
    after_reshapes,
    aten,
    is_backward,
    is_contiguous,
    readers,
    same_shape,
    sole_reader,
    value,
)
from cutegemm.backend.products import WITH_ADDEND, factors
from cutegemm.ops.product import DTYPES

ops = torch.ops.cutegemm
ADD = aten.add.Tensor
CHECKPOINTED = "checkpointing treats it otherwise than the product"


@dataclass
class Epilogue:
    product: Node
    total: Node  # the product with its addends, which is the activation's input
    bias: Node | None = None
    c: Node | None = None
    alpha: float = 1.0
    beta: float = 1.0
    activation: Activation | None = None
    note: str = ""  # what follows and is not fused, and why

    def addends(self, editor: Editor) -> tuple[Node | None, Node | None]:
        """Return the bias and c, in the product's shape."""
        shape, bias, c = value(self.product).shape, self.bias, self.c
        if bias is not None:
            bias = editor.viewed(bias, shape[1:])
        if c is not None and same_shape([value(c).numel()], [math.prod(shape)]):
            c = editor.viewed(c, shape)
        return bias, c

    def fuse(self) -> Node:
        """Replace the nodes by one call, and return it."""
        editor = Editor(self.product, place=self.total)
        result = self.activation.result if self.activation else self.total
        name = self.activation.name if self.activation else None
        scales, dtype = (self.alpha, self.beta), value(result).dtype
        arguments = (*factors(self.product), *self.addends(editor), name, *scales, dtype)
        if self.activation and self.activation.is_differentiated():
            # The steps that the gradient needs stay, and are computed from the kept input.
            return editor.fuse(ops.gemm_keeping.default, arguments, result, self.total)
        return editor.fuse(ops.gemm.default, arguments, result)


def match_epilogue(product: Node, own_bias: Node | None = None) -> Epilogue:
    epilogue = Epilogue(product, after_reshapes(product), own_bias)
    if product.target in WITH_ADDEND:
        _take_own_addend(epilogue, product.args[0], product.kwargs)
    while _take_addend(epilogue):
        pass
    if not is_backward(product):
        _take_activation(epilogue)
    # A cast that has a pointwise reader is free there, whereas here it would double the bytes.
    cast = sole_reader(epilogue.total)
    if cast and cast.target is CAST and len(epilogue.total.users) == 1 and epilogue.c is None:
        if cast.args[1] == torch.float32 and all(user.op == "output" for user in cast.users):
            epilogue.total = cast
    return epilogue


def _take_own_addend(epilogue: Epilogue, addend: Any, scales: Any) -> None:
    """Take the arguments of an `addmm`."""
    epilogue.alpha, beta = float(scales.get("alpha", 1)), float(scales.get("beta", 1))
    if beta == 1 and same_shape(value(addend).shape, value(epilogue.product).shape[1:]):
        epilogue.bias = addend
    elif beta != 0:
        epilogue.c, epilogue.beta = addend, beta


def _take_addend(epilogue: Epilogue) -> bool:
    total = epilogue.total
    add = next((reader for reader in readers(total) if _addend(reader, total)), None)
    if add is None or (addend := _addend(add, total)) is None:
        return False
    shape, (is_whole, is_row) = value(total).shape, _extent(addend, total, epilogue.product)
    if len(total.users) > 1:
        reason = "the product has another reader"
    elif value(addend).dtype not in DTYPES or add.kwargs.get("alpha", 1) != 1:
        reason = "the addend is scaled, or is not of a floating-point type of at most 32 bits"
    elif not (same_shape(value(add).shape, shape) and is_contiguous(add) and (is_whole or is_row)):
        reason = "the addend is neither one row nor a matrix laid out as the product is"
    elif not may_join(epilogue.product, add):
        reason = CHECKPOINTED
    elif is_backward(add) and addend > epilogue.product:
        reason = "waiting for the addend would keep the operands in memory"
    elif is_whole and epilogue.c is None:
        epilogue.c, epilogue.total = addend, after_reshapes(add)
        return True
    elif is_row and epilogue.bias is None:
        epilogue.bias, epilogue.total = addend, after_reshapes(add)
        return True
    else:
        reason = "the epilogue adds one bias and one residual"
    epilogue.note = f"a sum is not fused: {reason}"
    return False


def _extent(operand: Node, total: Node, product: Node) -> tuple[bool, bool]:
    """Whether an operand is laid out as `total`, the product's view, and whether it is a row."""
    shape, own, matrix = (value(node).shape for node in (total, operand, product))
    is_whole = same_shape(own, shape) and (is_contiguous(operand) or same_shape(shape, matrix))
    is_row = all(same_shape(each, matrix[1:]) for each in (own[-1:], shape[-1:]))
    return is_whole, is_row and same_shape([math.prod(own)], own[-1:])


def _addend(node: Node, total: Node, target: Any = ADD) -> Node | None:
    """Return the other tensor, if `node` is its sum (or other `target`) with `total`."""
    others = [each for each in node.all_input_nodes if each is not total]
    if node.target is target and len(others) == 1 and isinstance(value(others[0]), torch.Tensor):
        return others[0]
    return None


def _take_activation(epilogue: Epilogue) -> None:
    found = find_activations(epilogue.total)
    activation = next((each for each in found if each.is_sole_reader()), None)
    if activation and not may_join(
        epilogue.product, activation.result, activation.is_differentiated()
    ):
        epilogue.note = f"{activation.name} is not fused: {CHECKPOINTED}"
    elif activation:
        epilogue.activation, result = activation, after_reshapes(activation.result)
        follows = any(_addend(reader, result) for reader in readers(result))
        epilogue.note = "a sum is not fused: it comes after the activation" if follows else ""
    elif found:
        epilogue.note = f"{found[0].name} is not fused: its input has another reader"


def fuse_layer_scale(call: Node) -> Node:
    """Add `* gamma + post_residual`, or the sum alone, to a call. Return the call that remains."""
    arguments, last = arguments_of(call), after_reshapes(call)
    # With c there would be two tiles to load, and the TMA epilogue has buffers for one.
    if call.target is not ops.gemm.default or arguments["c"] is not None or is_backward(call):
        return call
    if gamma := _sole_operand(last, aten.mul.Tensor, call, is_row=True):
        last = after_reshapes(next(iter(last.users)))
    if not (residual := _sole_operand(last, ADD, call, is_row=False)):
        return call
    (add,), shape = last.users, value(call).shape
    if value(residual).dtype != value(add).dtype or not may_join(call, add):
        return call
    editor = Editor(call, place=add)
    arguments["gamma"] = gamma and editor.viewed(gamma, shape[1:])
    arguments |= {"post_residual": editor.viewed(residual, shape), "out_dtype": value(add).dtype}
    return editor.fuse(call.target, [*arguments.values()], add)


def _sole_operand(node: Node, target: Any, call: Node, is_row: bool) -> Node | None:
    """Return the row, or the matrix, with which the node's only user combines it."""
    user = next(iter(node.users), None)
    if user is None or len(node.users) > 1 or not (other := _addend(user, node, target)):
        return None
    plain = not user.kwargs and value(other).dtype in DTYPES and is_contiguous(user)
    same = same_shape(value(user).shape, value(node).shape)
    return other if plain and same and _extent(other, node, call)[is_row] else None
