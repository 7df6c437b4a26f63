"""Adding nodes to an ATen graph, with the metadata that Inductor expects of traced ones."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from cutegemm.backend.checkpoints import POLICY, REGION, keep_saved
from cutegemm.backend.nodes import (
    CAST,
    ONLY_BACKWARD,
    PERMUTE,
    Shape,
    aten,
    is_backward,
    is_transpose,
    same_shape,
    source,
    value,
)
from cutegemm.torch_private import detect_fake_mode, is_erased, without_autocast

# Where a node came from, which pass it belongs to, and whether it is checkpointed.
INHERITED = (
    *("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "seq_nr", "custom"),
    *("partitioner_tag", "autograd_backward", ONLY_BACKWARD),
    *(POLICY, REGION),
)


class Editor:
    """Puts new nodes before `place`, as parts of the same layer as `origin`."""

    def __init__(self, origin: Node, place: Node) -> None:
        self._graph: Graph = origin.graph
        self._place = place
        self._last: Node | None = None  # the place itself may be erased on the way
        self._meta = {key: origin.meta[key] for key in INHERITED if key in origin.meta}
        self._backward = is_backward(origin)
        self.fake_mode: Any = detect_fake_mode([value(origin)])

    def call(self, target: Callable, *args: Any, **kwargs: Any) -> Node:
        fake_args, fake_kwargs = map_arg((args, kwargs), value)
        with self.fake_mode, torch.no_grad(), without_autocast():
            result = target(*fake_args, **fake_kwargs)
        with self._graph.inserting_after(self._last or self._place.prev):
            node = self._last = self._graph.call_function(target, args, kwargs)
        node.meta.update(self._meta, val=result)
        return node

    def item(self, results: Node, index: int) -> Node:
        return self.call(operator.getitem, results, index)

    def transposed(self, matrix: Node) -> Node:
        return source(matrix) if is_transpose(matrix) else self.call(PERMUTE, matrix, [1, 0])

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype == dtype else self.call(CAST, node, dtype)

    def viewed(self, node: Node, shape: Shape) -> Node:
        if same_shape(value(node).shape, shape):
            return node
        return self.call(aten.view.default, node, [self.size(size, node) for size in shape])

    def replace(self, old: Node, new: Node) -> None:
        """Give the readers of `old` the same elements from `new`, in the form that they expect."""
        if old.users:
            keep_saved(old, new)
            old.replace_all_uses_with(
                self.cast(self.viewed(new, value(old).shape), value(old).dtype)
            )
        erase_unused(old)

    def fuse(self, target: Callable, arguments: Sequence[Any], *olds: Node) -> Node:
        """Replace some nodes by the results of one call, and return the call."""
        call = self.call(target, *arguments)
        for index, old in enumerate(olds):
            if len(olds) == 1:
                self.replace(old, call)
            elif old.users:
                self.replace(old, self.item(call, index))
        return call

    def size(self, size: int | torch.SymInt, tensor: Node) -> int | Node:
        """A dynamic size is a node. The one that the model itself left at -1 may have none."""
        if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
            return int(size)
        for dimension, own in enumerate(value(tensor).shape):
            if same_shape([own], [size]):
                return self.call(aten.sym_size.int, tensor, dimension)
        for node in itertools.takewhile(lambda node: node < self._place, self._graph.nodes):
            usable = isinstance(value(node), torch.SymInt) and is_backward(node) <= self._backward
            if usable and value(node).node.expr == size.node.expr:
                return node
        return -1


def erase_unused(node: Node) -> None:
    """Erase the node if nothing reads it, then its inputs likewise."""
    pending = [node]
    while pending:
        node = pending.pop()
        if not (node.users or is_erased(node) or node.is_impure()):
            pending += node.all_input_nodes
            node.graph.erase_node(node)
