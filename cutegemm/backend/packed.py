"""Gives the products of quantised weights the usual epilogues.

Each `packed_linear` is first spelled as an `mm` with an unpacked weight, which the patterns know.
The call that they make of it then goes back to the packed weight, so nothing is ever unpacked.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from cutegemm.backend import products
from cutegemm.backend.editor import Editor
from cutegemm.backend.entries import arguments_of, layer_of
from cutegemm.backend.epilogue import Epilogue, fuse_layer_scale, match_epilogue
from cutegemm.backend.gating import GatedPair, find_gated_pairs
from cutegemm.backend.nodes import aten, is_contiguous, same_shape, source, value
from cutegemm.kernels.gemm.packing import BLOCK_ROWS
from cutegemm.torch_private import is_erased

ops = torch.ops.cutegemm
KEEPS_NOTHING = "is not fused: its gradient needs the product"


def fuse_packed(graph: Graph, any_device: bool) -> dict[Node, str]:
    """Return every call with a packed weight, and the report's note on it."""
    calls = graph.find_nodes(op="call_function", target=ops.packed_linear.default)
    calls = [x for x in calls if any_device or not products.unusable(value(x).device)]
    notes = {call: "" for call in calls if not _is_bare(call)}
    plain = [_as_product(call) for call in calls if call not in notes]
    for pair in find_gated_pairs(plain):
        if _is_one_call(pair):
            name = layer_of(pair.up.product).rpartition(".")[2] or "another product"
            notes[_fold_pair(pair.fuse())] = "" if pair.up.columns else f"in one call with {name}"
    for product in reversed(plain):
        if is_erased(product):
            continue
        epilogue = match_epilogue(product)
        if value(epilogue.total).dtype != value(product).dtype:  # the kernel would round it
            bias = source(product) if product.target is aten.addmm.default else None
            epilogue = Epilogue(product, product, bias, note="what follows is in another type")
        if (activation := epilogue.activation) and activation.is_differentiated():
            epilogue.activation, epilogue.note = None, f"{activation.name} {KEEPS_NOTHING}"
        scaled = fuse_layer_scale(call := epilogue.fuse())
        notes[_fold(scaled)] = epilogue.note if scaled is call else ""
    return notes


def _is_bare(call: Node) -> bool:
    """Whether it is a layer as torch has them: a product, with at most a bias."""
    arguments, result = arguments_of(call), value(call)
    given = {name for name, x in arguments.items() if x is not None}
    if given - {"a", "b", "packing", "columns", "bias"} or result.dim() < 2:
        return False
    return "bias" not in given or same_shape(value(arguments["bias"]).shape, result.shape[-1:])


def _as_product(call: Node) -> Node:
    arguments, editor = arguments_of(call), Editor(call, place=call)
    x, columns, bias = arguments["a"], arguments["columns"], arguments["bias"]
    (*leading, depth), dtype = value(x).shape, value(x).dtype
    settings = arguments["packing"], columns, int(depth), dtype
    weight = editor.transposed(editor.call(ops.unpack.default, arguments["b"], *settings))
    shape = [*(editor.size(size, x) for size in leading), columns]
    if len(leading) > 1:
        if not is_contiguous(x):
            x = editor.call(aten.clone.default, x, memory_format=torch.contiguous_format)
        x = editor.call(aten.view.default, x, [-1, int(depth)])
    if bias is None:
        product = editor.call(aten.mm.default, x, weight)
    else:
        product = editor.call(aten.addmm.default, editor.cast(bias, dtype), x, weight)
    editor.replace(call, editor.call(aten.view.default, product, shape))
    return product


def _is_one_call(pair: GatedPair) -> bool:
    gate, up = (source(products.factors(branch.product)[1]) for branch in pair[:2])
    is_cut_at_bands = not any(column % BLOCK_ROWS for column in pair.up.columns or ())
    return gate.args[1:] == up.args[1:] and is_cut_at_bands and not pair.is_differentiated()


def _fold_pair(call: Node) -> Node:
    arguments, editor = arguments_of(call), Editor(call, place=call)
    (gate, packing), (up, _) = (_packed(arguments[x], editor) for x in ("w_gate", "w_up"))
    product = arguments["x"], gate, packing, value(call).shape[1], up
    terms = (arguments[name] for name in ("activation", "b_gate", "b_up"))
    return editor.fuse(ops.packed_linear.default, [*product, *terms], call)


def _fold(call: Node) -> Node:
    arguments, editor = arguments_of(call), Editor(call, place=call)
    product = arguments["a"], *_packed(source(arguments["b"]), editor), value(call).shape[1], None
    terms = [*product, arguments["activation"], arguments["bias"], None, arguments["c"]]
    gamma, residual = arguments["gamma"], arguments["post_residual"]
    if value(call).dtype == value(arguments["a"]).dtype:
        return editor.fuse(ops.packed_linear.default, [*terms, gamma, residual], call)
    result = folded = editor.call(ops.packed_linear.default, *terms)  # or it would round the sum
    result = result if gamma is None else editor.call(aten.mul.Tensor, result, gamma)
    editor.replace(call, editor.call(aten.add.Tensor, result, residual))
    return folded


def _packed(weight: Any, editor: Editor) -> tuple[Node, str]:
    """Return the bytes, and the packing, of an unpacked weight or of some of its rows."""
    if weight.target is ops.unpack.default:
        return weight.args[:2]
    packed, packing = source(weight).args[:2]
    bands = (row // BLOCK_ROWS for row in weight.args[2:])
    return editor.call(aten.slice.Tensor, packed, 0, *bands), packing  # type: ignore[return-value]
