"""Whether a tensor may be given other strides than it was traced with."""

import torch
from torch.fx import Node

from cutegemm.backend.nodes import CAST, aten, family, is_pointwise, is_view, value

# Inductor drops these when they change nothing, and their readers then get their input.
COPIES = (CAST, aten.clone.default)
ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)

PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
CACHE_WRITES = (aten.index_put, aten.index_copy)


def takes_any_strides(tensor: Node) -> bool:
    """Whether all that reads the tensor's memory is known to ask for its strides at run time.

    Anything else may have them built in: `as_strided`, a Triton kernel, a custom op, or the code
    after the graph.
    """
    dtype, pending, seen = value(tensor).dtype, [tensor], {tensor}
    while pending:
        node = pending.pop()
        is_own_buffer = getattr(value(node), "dtype", dtype) != dtype
        for user in node.users:
            if _may_pass_on(user):
                pending += {user} - seen
                seen.add(user)
            elif not is_own_buffer and not _reads_by_index(user, node):
                return False
    return True


def _may_pass_on(node: Node) -> bool:
    """Whether the node's result may be its input's memory."""
    if node.target in ARITHMETIC:
        return not all(isinstance(x, Node) and _depends_on_an_input(x) for x in node.args)
    return is_view(node) or node.target in COPIES


def _depends_on_an_input(node: Node) -> bool:
    """If not, Inductor may fold it to a constant, such as a factor of 1."""
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        if node.op == "placeholder" and isinstance(value(node), torch.Tensor):
            return True
        pending += set(node.all_input_nodes) - seen
        seen.update(node.all_input_nodes)
    return False


def _reads_by_index(node: Node, operand: Node) -> bool:
    name = str(node.target)
    return (
        node.target in (aten.cat.default, aten.sym_size.int)
        or family(node) in PRODUCTS
        or (family(node) in CACHE_WRITES and node.args[0] is not operand)
        or name.startswith(("aten._scaled_dot_product_", "cutegemm."))
        or (name.startswith("aten.") and is_pointwise(node))
    )
