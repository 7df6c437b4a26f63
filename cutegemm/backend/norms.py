"""Puts the library's RMSNorm, however a model writes it, between two of its products.

There it starts while the first product ends. One that needs a gradient stays with Inductor.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from cutegemm.backend.editor import Editor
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
from cutegemm.ops.product import DTYPES, INPUT_DTYPES


class RmsNorm(NamedTuple):
    x: Node
    weight: Node
    eps: float
    result: Node


def fuse_rms_norms(graph: Graph) -> None:
    """One that is differentiated does not match, since its steps have further readers."""
    roots = graph.find_nodes(op="call_function", target=aten.rsqrt.default)
    for x, weight, eps, result in [*filter(None, map(_match, roots))]:
        forms = with_reshapes(result)
        readers = (each for form in forms for each in form.users if not is_reshape(each))
        if all(str(each.target).startswith("cutegemm.") for each in (before_reshapes(x), *readers)):
            arguments = x, weight, None, None, eps, False, None
            Editor(result, place=result).fuse(torch.ops.cutegemm.norm.default, arguments, result)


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
