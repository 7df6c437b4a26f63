"""Puts `scaled_gemm` in the place of `torch._scaled_mm`, with what follows it in the epilogue."""

from typing import Any

import torch
from torch.fx import Graph, Node

from cutegemm.backend import products
from cutegemm.backend.editor import Editor
from cutegemm.backend.epilogue import match_epilogue
from cutegemm.backend.nodes import same_shape, value
from cutegemm.ops.product import DTYPES, FP8_DTYPES
from cutegemm.torch_private import scaled_mm

PARAMETERS = ("a", "b", "scale_a", "scale_b", "bias", "scale_result", "out_dtype", "use_fast_accum")


def fuse_scaled(graph: Graph, any_device: bool) -> dict[Node, str]:
    """Return the new calls, each with the report's note on it."""
    found = graph.find_nodes(op="call_function", target=scaled_mm.default)
    taken = [x for x in found if any_device or not products.unusable(value(x).device)]
    return dict(_fuse(product) for product in reversed(taken) if _is_served(product))


def _arguments(product: Node) -> dict[str, Any]:
    return dict(zip(PARAMETERS, product.args, strict=False)) | product.kwargs


def _is_served(product: Node) -> bool:
    arguments, (m, n) = _arguments(product), value(product).shape
    a, b, *scales = (value(arguments[name]) for name in PARAMETERS[:4])
    return (
        {a.dtype, b.dtype} <= {*FP8_DTYPES}
        and value(product).dtype in DTYPES
        and arguments.get("scale_result") is None
        and not any(same_shape([size], [0]) for size in (*a.shape, n))
        and all(
            x.dtype == torch.float32 and (same_shape(x.shape, row) or same_shape([x.numel()], [1]))
            for x, row in zip(scales, ((m, 1), (1, n)), strict=True)
        )
    )


def _fuse(product: Node) -> tuple[Node, str]:
    arguments = _arguments(product)
    operands = [arguments[name] for name in PARAMETERS[:4]]
    fast_accum = bool(arguments.get(PARAMETERS[-1]))
    return fuse_with_epilogue(product, operands, arguments.get("bias"), fast_accum)


def fuse_with_epilogue(
    product: Node, operands: list[Node], bias: Node | None = None, fast_accum: bool = False
) -> tuple[Node, str]:
    """Replace a product, and what follows it, by a call on these values and scales."""
    epilogue = match_epilogue(product, bias)
    if (activation := epilogue.activation) and activation.is_differentiated():
        epilogue.note = f"{activation.name} is not fused: its gradient needs the product"
        activation = None
    editor = Editor(product, place=epilogue.total)
    result = activation.result if activation else epilogue.total
    rest = activation and activation.name, value(result).dtype, fast_accum
    fields = *operands, *epilogue.addends(editor), *rest
    return editor.fuse(torch.ops.cutegemm.scaled_gemm.default, fields, result), epilogue.note
