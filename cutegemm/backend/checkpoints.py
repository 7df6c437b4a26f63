"""What activation checkpointing asks of a node, so that a fusion asks the same of its call.

Checkpointing tags each node of a region as one to recompute or one to save. torch's partitioner
obeys the tags after the pass has run, except that it never saves a view for its own sake.
"""

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from cutegemm.backend.nodes import family, is_view, source, value

POLICY, REGION = "recompute", "ac_graph_id"  # keys of `Node.meta`
RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
KEEPING = [f"{x}{name}_keeping" for x in ("", "adapted_") for name in ("gemm", "gated_linear")]


def is_recomputed(node: Node) -> bool:
    """Whether the backward pass computes the node again. What a later region reads is saved."""
    own = node.meta.get(REGION, 0)
    ends_region = any(user.meta.get(REGION, own) > own for user in node.users)
    return node.meta.get(POLICY) in RECOMPUTE and not ends_region


def keep_saved(old: Node, new: Node) -> None:
    """`new` is about to replace `old`. If `old` was to be saved, save what holds its elements."""
    while is_view(new):
        new = source(new)
    if new.meta.get(POLICY) in RECOMPUTE and not is_recomputed(old):
        new.meta[POLICY] = CheckpointPolicy.MUST_SAVE


def may_join(product: Node, last: Node, saves_both: bool = False) -> bool:
    """Whether one call may compute `product` and what follows it, up to `last`.

    A call is recomputed whole or not at all. So one that returns the pre-activation and the result
    (`saves_both`) would save both where the policy asks for the product alone.
    """
    same_region = last.meta.get(REGION) in (None, product.meta.get(REGION))
    return same_region and not (saves_both and is_recomputed(last) and not is_recomputed(product))


def drop_unsaved_outputs(graph: Graph) -> None:
    """After partitioning: a call that will be recomputed need not store its pre-activation yet."""
    for call in list(graph.nodes):
        name = getattr(family(call), "__name__", "")
        if name in KEEPING and [user.args[1] for user in call.users] == [0]:
            plain = getattr(torch.ops.cutegemm, name.removesuffix("_keeping")).default
            (result,) = call.users
            call.target, call.meta["val"] = plain, value(result)
            result.replace_all_uses_with(call)
            graph.erase_node(result)
