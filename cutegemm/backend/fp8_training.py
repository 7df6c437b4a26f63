"""Takes the three products of each linear layer to FP8, in the joint graph and before `fusion`.

A layer is a product of the forward pass whose second operand is a view or a cast of an input. A
matrix is quantised once for all the products that read it, and with it its transpose. So the
backward pass reads an activation's 8-bit transpose, and that is what torch's partitioner saves.
A weight is quantised in each pass, because a saved copy would undo FSDP's sharding of it.
"""

import dataclasses
from collections.abc import Collection, Hashable
from typing import NamedTuple

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from cutegemm.backend.checkpoints import POLICY, REGION
from cutegemm.backend.editor import Editor, erase_unused
from cutegemm.backend.entries import describe_call, layer_of
from cutegemm.backend.fusion import ENTRY
from cutegemm.backend.nodes import (
    CAST,
    aten,
    identity,
    is_backward,
    is_transpose,
    is_view,
    mark_backward,
    source,
    value,
)
from cutegemm.backend.products import factors, is_product, normalise, refusal
from cutegemm.backend.report import GraphReport
from cutegemm.backend.scaled import fuse_with_epilogue
from cutegemm.ops.alignment import example, is_column_major
from cutegemm.ops.fp8_linear import SCALINGS, reason_for_16_bits
from cutegemm.ops.quantize_transposed import E4M3
from cutegemm.torch_private import sort_topologically

ops = torch.ops.cutegemm
LAYER_CALLS = ("gemm", "gated_linear", "joined_linear", "chained_gemm")


class Operand(NamedTuple):
    """A factor as the tensor cores read it, with K along its rows: a matrix, or its transpose."""

    matrix: Node
    transposed: bool

    @staticmethod
    def of(factor: Node, transposed: bool) -> "Operand":
        while is_transpose(factor) or factor.target is aten.alias.default:
            factor, transposed = source(factor), transposed != is_transpose(factor)
        return Operand(factor, transposed)

    def is_transpose_of(self, other: "Operand") -> bool:
        same = identity(self.matrix) == identity(other.matrix)
        return same and self.transposed != other.transposed


class Fp8Training:
    def __init__(self, scaling: str, unquantized: Collection[str], any_device: bool) -> None:
        self._recipes, self._unquantized = SCALINGS[scaling], unquantized
        self._any_device = any_device
        self._copies: dict[Hashable, list[tuple[Node, Node]]] = {}
        self._notes: dict[Node, str] = {}  # of the new calls
        self._reasons: dict[str, str] = {}  # why a layer stays in 16 bits

    def convert(self, graph: Graph) -> None:
        graph.eliminate_dead_code()
        mark_backward(graph)
        normalise(graph, self._any_device)
        products = [
            x for x in graph.nodes if is_product(x) and not refusal(x, self._any_device, True)
        ]
        layers: dict[Hashable, list[Node]] = {}
        operands: dict[Node, list[Node]] = {}
        for product in products:
            alike = layers.setdefault(_kind(product), [])
            if is_backward(product):
                found = self._backward_operands(product, alike)
            elif found := self._forward_operands(product):
                alike.append(product)
            if found:
                operands[product] = found
        # Backwards, so that of two products that are added the later one does the adding.
        self._notes = dict(fuse_with_epilogue(x, operands[x]) for x in reversed(operands))
        drop_unread_copies(graph)
        sort_topologically(graph)

    def add_to(self, report: GraphReport, first: int) -> None:
        """Add the new calls to this graph's entries, which start at `first`, and say why not."""
        for i, entry in enumerate(report.fused[first:], first):
            if entry.layer in self._reasons and entry.call.startswith(LAYER_CALLS):
                note = filter(None, (entry.note, f"not in FP8: {self._reasons[entry.layer]}"))
                report.fused[i] = dataclasses.replace(entry, note="; ".join(note))
        for call in sorted(self._notes):
            call.meta[ENTRY] = describe_call(call, self._notes[call])
            report.fused.append(call.meta[ENTRY])

    def _forward_operands(self, product: Node) -> list[Node] | None:
        if reason := self._refusal(product):
            self._reasons[layer_of(product)] = reason
            return None
        pairs = zip(_operands(product), self._recipes, strict=True)
        return _arguments(product, [self._quantized(x, recipe, product) for x, recipe in pairs])

    def _backward_operands(self, product: Node, layers: list[Node]) -> list[Node] | None:
        """A gradient's product reads the transpose of its layer's weight, or of its input."""
        (recipe, weight_recipe), operands = self._recipes, _operands(product)
        for layer in layers:
            x, weight = _operands(layer)
            for i in (1, 0):
                if operands[i].is_transpose_of(weight):
                    saved = self._quantized(operands[i], weight_recipe, product)
                elif operands[i].is_transpose_of(x):
                    saved = self._quantized(x._replace(transposed=not x.transposed), recipe, layer)
                else:
                    continue
                grad = self._quantized(operands[1 - i], recipe, product)
                return _arguments(product, [grad, saved] if i else [saved, grad])
        return None

    def _refusal(self, product: Node) -> str | None:
        origin = weight = factors(product)[1]
        while is_view(origin) or origin.target is CAST:
            origin = source(origin)
        if origin.op != "placeholder":
            return "its second operand is computed in the graph"
        if any(scale != 1 for scale in product.kwargs.values()):
            return "scaled_gemm has no alpha or beta"
        shape = [example(size) or 0 for size in value(weight).shape]
        return reason_for_16_bits(layer_of(product), shape, self._unquantized)

    def _quantized(self, operand: Operand, recipe: str, reader: Node) -> tuple[Node, Node]:
        """Return the operand's values and scales, made in the pass and region of `reader`."""
        matrix, region = operand.matrix, reader.meta.get(REGION)
        key = identity(matrix), recipe, is_backward(reader), region
        if key not in self._copies:
            editor, flipped = Editor(reader, place=reader), is_column_major(value(matrix))
            in_rows = editor.transposed(matrix) if flipped else matrix
            call = editor.call(ops.quantize_transposed.default, in_rows, recipe, True)
            items = [editor.item(call, i) for i in range(4)]
            if POLICY in call.meta:  # a policy that saves a product does not save its operands
                for node in (call, *items):
                    node.meta[POLICY] = CheckpointPolicy.PREFER_RECOMPUTE
            copies = [(items[2], items[3]), (items[0], items[1])]
            self._copies[key] = copies[::-1] if flipped else copies
        return self._copies[key][operand.transposed]


def _kind(product: Node) -> Hashable:
    """Equal for a layer's three products: they have its name, and the same sizes in some order."""
    a, b = map(value, factors(product))
    return layer_of(product), *sorted(example(size) or 0 for size in (*a.shape, b.shape[1]))


def _operands(product: Node) -> tuple[Operand, Operand]:
    a, b = factors(product)
    return Operand.of(a, False), Operand.of(b, True)


def _arguments(product: Node, quantized: list[tuple[Node, Node]]) -> list[Node]:
    """Return `scaled_gemm`'s a, b, scale_a and scale_b."""
    (a, scale_a), (b, scale_b) = quantized
    editor = Editor(product, place=product)
    return [a, editor.transposed(b), scale_a, editor.transposed(scale_b)]


def drop_unread_copies(graph: Graph) -> bool:
    """Have each call make only the copy that is read, and say whether that changed any.

    After partitioning there are more: a checkpointed matrix needs its transpose the second time.
    """
    changed = False
    for call in graph.find_nodes(op="call_function", target=ops.quantize_transposed.default):
        (x, recipe, both), read = call.args, [item for item in call.users if item.users]
        wants_transpose = {item.args[1] in (0, 1) for item in read}
        if not both or len(wants_transpose) != 1:
            continue
        editor, changed = Editor(call, place=call), True
        if True in wants_transpose:
            new = editor.call(call.target, x, recipe, False)
        else:
            new = editor.call(ops.quantize.default, x, E4M3, recipe)
        for item in read:
            item.args = new, item.args[1] % 2
        for node in (*call.users, call):
            erase_unused(node)
    return changed
