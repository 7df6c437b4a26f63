"""The matrix products of a graph, and which of them the library takes."""

import torch
from torch.fx import Graph, Node

from cutegemm.backend.editor import Editor, erase_unused
from cutegemm.backend.nodes import (
    PERMUTE,
    RESHAPES,
    aten,
    family,
    is_contiguous,
    is_transpose,
    same_shape,
    source,
    value,
)
from cutegemm.gpu import missing_gpu
from cutegemm.kernels.parts.hardware import dtype_name
from cutegemm.ops.alignment import example
from cutegemm.ops.product import DTYPES, INPUT_DTYPES, allows_tf32
from cutegemm.torch_private import grouped_mm, int_mm, scaled_mm

PLAIN = (aten.mm.default, aten.mm.dtype)
WITH_ADDEND = (aten.addmm.default, aten.addmm.dtype)
BATCHED = "a batch of products, as in attention, which Inductor has its own patterns for"
LEFT_ALONE: dict[object, str] = {
    aten.bmm: BATCHED,
    aten.baddbmm: BATCHED,
    scaled_mm: "it is not on Hopper, or has block scales, a scaled result or one of 8 bits",
    int_mm: "already quantised: call cutegemm.scaled_gemm for it",
    grouped_mm: "a grouped product: call cutegemm.grouped_gemm for it",
}

# Of a float32 product whose operands are copied: the multiply-adds for each element that is, at
# full accuracy and with TF32, and the multiply-adds in all.
LEAST_REUSE, LEAST_FLOAT32_WORK = (256, 512), 2**29


def is_product(node: Node) -> bool:
    return node.target in (*PLAIN, *WITH_ADDEND) or family(node) in LEFT_ALONE


def factors(product: Node) -> tuple[Node, Node]:
    first = family(product) in (aten.addmm, aten.baddbmm)
    a, b = product.args[first : first + 2]
    assert isinstance(a, Node) and isinstance(b, Node)
    return a, b


def unusable(device: torch.device) -> str | None:
    """Why the kernels cannot run on a device, or None if they can."""
    if device.type != "cuda":
        return f"its tensors are on {device}, not on a Hopper GPU"
    return missing_gpu(index=device.index)


def refusal(product: Node, any_device: bool, will_quantize: bool) -> str | None:
    """Why a product stays with torch, or None if it does not."""
    if family(product) in LEFT_ALONE:
        return LEFT_ALONE[family(product)]
    a, b = map(value, factors(product))
    if a.dtype not in (INPUT_DTYPES if will_quantize else DTYPES):
        return f"its operands are {dtype_name(a.dtype)}: use bfloat16, float16 or autocast"
    if any(value(node).layout != torch.strided for node in factors(product)):
        return "an operand is sparse"
    if any(isinstance(size, int) and size == 0 for size in (*a.shape, *b.shape)):
        return "it is empty"
    if any(isinstance(scale, Node) for scale in product.kwargs.values()):
        return "its alpha or beta is known only at run time"
    if a.dtype == torch.float32 and not _gains_in_float32(a, b):
        return "it is in float32, and too small to pay for the copies that its operands need"
    return None if any_device else unusable(a.device)


def _gains_in_float32(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Judge by the sizes that are traced. Only TF32 reads operands in place, if K is contiguous."""
    m, n, k = (example(size) or 1 for size in (a.shape[0], *b.shape[::-1]))
    tf32 = allows_tf32()
    if tf32 and example(a.stride(1)) == example(b.stride(0)) == 1 and k % 4 == 0:
        return True
    return m * n >= LEAST_REUSE[tf32] * (m + n) and m * n * k >= LEAST_FLOAT32_WORK


def normalise(graph: Graph, any_device: bool) -> None:
    """Undo two detours of torch's, so that a layer is one `mm` with its readers right after it."""
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        a = value(source(node))
        if a.dtype in INPUT_DTYPES and (any_device or not unusable(a.device)):
            _fold_batch(node)
    # Autograd transposes a weight's gradient twice.
    for node in graph.find_nodes(op="call_function", target=PERMUTE):
        if is_transpose(node) and is_transpose(source(node)):
            if (original := source(source(node))).target in PLAIN:
                node.replace_all_uses_with(original)
                erase_unused(node)


def _fold_batch(product: Node) -> None:
    """A `bmm` with one matrix for the whole batch is a linear layer.

    `einsum` makes a batch of one, and `matmul` repeats a frozen weight if the input is strided.
    """
    a, b = factors(product)
    batch, rows, depth = value(a).shape
    editor = Editor(product, place=product)
    if same_shape([batch], [1]):
        a, b = (editor.call(aten.select.int, factor, 0, 0) for factor in (a, b))
    elif repeated := _repeated_matrix(b, editor):
        if not is_contiguous(a):
            a = editor.call(aten.clone.default, a, memory_format=torch.contiguous_format)
        a, b = editor.viewed(a, (batch * rows, depth)), repeated
    else:
        return
    editor.replace(product, editor.call(aten.mm.default, a, b))


def _repeated_matrix(batch: Node, editor: Editor) -> Node | None:
    shape = value(batch).shape
    if batch.target is aten.expand.default and same_shape(value(source(batch)).shape, shape[1:]):
        return source(batch)
    if batch.target in RESHAPES and same_shape(value(source(batch)).shape, shape):
        return _repeated_matrix(source(batch), editor)
    if batch.target is PERMUTE and batch.args[1] == [0, 2, 1]:
        matrix = _repeated_matrix(source(batch), editor)
        return matrix and editor.transposed(matrix)
    return None
