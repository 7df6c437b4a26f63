"""Questions about the nodes of an ATen graph.

None of them adds a guard: what is not known for every value of a dynamic size counts as false.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cutegemm.torch_private import unsafe_view

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
PERMUTE = aten.permute.default
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
RESHAPING_VIEWS = (
    aten.view.default,
    unsafe_view.default,
    aten.reshape.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    aten.alias.default,
)
RESHAPES = (*RESHAPING_VIEWS, aten.clone.default)  # a dropout that is off leaves a clone
VIEWS = (
    *RESHAPING_VIEWS,
    *SPLITS,
    PERMUTE,
    aten.slice.Tensor,
    aten.select.int,
    aten.expand.default,
)
ONLY_BACKWARD = "cutegemm_only_backward"  # a key of `Node.meta`

Shape = Sequence[int | torch.SymInt]


def value(node: Node) -> Any:
    """The fake tensor that stands for the node's result."""
    return node.meta.get("val")


def example_value(argument: Any) -> Any:
    """The same in the graph that Dynamo has captured, where an argument may be no node."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def source(node: Node) -> Node:
    """The tensor that a view or a cast is of."""
    return node.all_input_nodes[0]


def family(node: Node) -> object:
    """The node's operator, whichever overload it is."""
    return getattr(node.target, "overloadpacket", None)


def same_shape(x: Shape, y: Shape) -> bool:
    return len(x) == len(y) and all(
        statically_known_true(i == j) for i, j in zip(x, y, strict=True)
    )


def is_contiguous(node: Node, order: Sequence[int] | None = None) -> bool:
    """`order` lists the dimensions from the slowest in memory, if that is not their own order."""
    tensor, step = value(node), 1
    for dimension in reversed(order or range(tensor.dim())):
        size, stride = tensor.shape[dimension], tensor.stride(dimension)
        if not (statically_known_true(size == 1) or statically_known_true(stride == step)):
            return False
        step = step * size
    return True


def is_reshape(node: Node) -> bool:
    """Whether the node holds its input's elements, in the same order in memory."""
    may_be = node.target in (*RESHAPES, PERMUTE)  # einsum permutes dimensions of size 1
    return may_be and is_contiguous(node) and is_contiguous(source(node))


def is_view(node: Node) -> bool:
    """Whether the node picks elements of its input by their indices, and copies none."""
    return node.target in VIEWS or (node.target is operator.getitem and is_view(source(node)))


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and torch.is_tensor(value(node))


def is_transpose(node: Node) -> bool:
    return node.target is PERMUTE and node.args[1] in ([1, 0], (1, 0))


def identity(node: Node) -> Hashable:
    """Equal for nodes that are the same views and casts of one tensor."""
    if node.target in (*RESHAPES, CAST, PERMUTE, aten.select.int):
        return node.target, identity(source(node)), str(node.args[1:]), str(node.kwargs)
    return node


def mark_backward(graph: Graph) -> None:
    """Mark the nodes that only the gradients need, some of which autograd traced as forward."""
    ends = [node for node in graph.nodes if node.op == "call_function" and node.is_impure()]
    ends += graph.output_node().all_input_nodes
    forward = {node for node in ends if "backward" not in node.meta.get("partitioner_tag", "")}
    for node in reversed(graph.nodes):
        if node in forward:
            forward.update(node.all_input_nodes)
        node.meta[ONLY_BACKWARD] = node.op == "call_function" and node not in forward


def is_backward(node: Node) -> bool:
    return node.meta.get(ONLY_BACKWARD, False)


def readers(node: Node) -> list[Node]:
    """The users of a node, less those by which the backward pass reads a forward value."""
    return [user for user in node.users if is_backward(node) or not is_backward(user)]


def sole_reader(node: Node) -> Node | None:
    found = readers(node)
    return found[0] if len(found) == 1 else None


def after_reshapes(node: Node) -> Node:
    """The last form of a tensor that goes through reshapes and is used for nothing else."""
    while len(node.users) == 1 and (reader := sole_reader(node)) and is_reshape(reader):
        node = reader
    return node


def before_reshapes(node: Node) -> Node:
    return before_reshapes(source(node)) if is_reshape(node) else node


def with_reshapes(node: Node) -> list[Node]:
    """List a node, and all the reshapes of it."""
    return [node, *(x for user in node.users if is_reshape(user) for x in with_reshapes(user))]
