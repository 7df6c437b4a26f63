"""Puts `grouped_gemm` in the place of `torch._grouped_mm`."""

from typing import Any

import torch
from torch.fx import Graph, Node

from cutegemm.backend import products
from cutegemm.backend.editor import Editor
from cutegemm.backend.nodes import same_shape, value
from cutegemm.ops.product import INPUT_DTYPES
from cutegemm.torch_private import grouped_mm

PARAMETERS = "a", "b", "offs", "bias"


def fuse_grouped(graph: Graph, any_device: bool) -> dict[Node, str]:
    """Return the new calls, each with the report's note on it."""
    calls = []
    for node in graph.find_nodes(op="call_function", target=grouped_mm.default):
        given: dict[str, Any] = dict(zip(PARAMETERS, node.args, strict=False)) | node.kwargs
        result = value(node)
        is_served = value(given["a"]).dtype in INPUT_DTYPES and given.get("bias") is None
        # torch pads the rows of its result to 16 bytes, and the readers were traced with those.
        is_dense = same_shape(result.stride()[-2:], (result.shape[-1], 1))
        if is_served and is_dense and (any_device or not products.unusable(result.device)):
            fields = given["a"], given["b"], given.get("offs"), None, None, result.dtype
            calls.append(
                Editor(node, place=node).fuse(torch.ops.cutegemm.grouped_gemm.default, fields, node)
            )
    return dict.fromkeys(calls, "")
