"""Takes the calls of a fused inference graph to eight bits, with one scale a row.

A quantised weight becomes two new inputs of the graph, which `weights` fills. An activation is
quantised in the graph, once for all the calls that read it.
"""

import dataclasses
from collections.abc import Collection, Hashable
from fnmatch import fnmatchcase

import torch
from torch.fx import Graph, Node

from cutegemm.backend.editor import Editor, erase_unused
from cutegemm.backend.entries import arguments_of, describe_call
from cutegemm.backend.fusion import ENTRY, UP_LAYER
from cutegemm.backend.nodes import (
    CAST,
    PERMUTE,
    RESHAPES,
    aten,
    identity,
    is_view,
    source,
    value,
)
from cutegemm.backend.report import GraphReport
from cutegemm.backend.weights import Recipe
from cutegemm.kernels.parts.hardware import LIMITS, SMALLEST_SCALE, dtype_name
from cutegemm.ops.product import DTYPES

ops = torch.ops.cutegemm
K_MULTIPLE = 16  # TMA's alignment, in elements of one byte
WEIGHT_VIEWS = (*RESHAPES, PERMUTE, CAST, aten.slice.Tensor, aten.select.int)


class Quantizer:
    def __init__(
        self,
        graph: Graph,
        constant_inputs: Collection[int],
        dtype: torch.dtype,
        unquantized: Collection[str],
    ) -> None:
        """`constant_inputs` are the positions of the model's parameters and buffers."""
        self._graph, self._dtype, self._unquantized = graph, dtype, unquantized
        inputs = graph.find_nodes(op="placeholder")
        self._positions = {
            inputs[i]: i
            for i in constant_inputs
            if not any(user.is_impure() and user.op != "output" for user in inputs[i].users)
        }
        self._activations: dict[Hashable, tuple[Node, Node]] = {}
        self.weights: dict[tuple[int, Recipe], tuple[Node, Node]] = {}  # in the order of the inputs

    def run(self, report: GraphReport) -> None:
        calls = {id(node.meta[ENTRY]): node for node in self._graph.nodes if ENTRY in node.meta}
        entries, report.fused = report.fused, []
        for entry in entries:
            call = calls.get(id(entry))
            reason = self._refusal(call) if call else "it is inside a torch.cond or the like"
            if call and not reason:
                note = "" if UP_LAYER in call.meta else entry.note  # a pair is two calls again
                for new, layer in zip(self._convert(call), _layers(call), strict=True):
                    report.fused.append(dataclasses.replace(describe_call(new, note), layer=layer))
            else:
                note = "; ".join(filter(None, (entry.note, f"not quantised: {reason}")))
                report.fused.append(dataclasses.replace(entry, note=note))

    def _refusal(self, call: Node) -> str | None:
        if call.target not in (ops.gemm.default, ops.gated_linear.default):
            return "it is no linear layer"
        arguments = arguments_of(call)
        for pattern in self._unquantized:
            if any(fnmatchcase(layer, pattern) for layer in _layers(call)):
                return f'the option "unquantized" has {pattern!r}'
        weights = _weights(call)
        if any(not isinstance(size, int) for size in value(weights[0]).shape):
            return "its weight has a dynamic shape"
        if not all(self._origin(weight, call) for weight in weights):
            return "its second operand is not a parameter or a buffer that the graph only reads"
        if value(weights[0]).shape[call.target is ops.gated_linear.default] % K_MULTIPLE:
            return f"K is not a multiple of {K_MULTIPLE}"
        if (arguments.get("alpha", 1), arguments.get("beta", 1)) != (1, 1):
            return "scaled_gemm has no alpha or beta"
        return None

    def _convert(self, call: Node) -> list[Node]:
        editor, arguments = Editor(call, place=call), arguments_of(call)
        gated = call.target is ops.gated_linear.default
        if (key := identity(source(call))) not in self._activations:
            self._activations[key] = _quantize_rows(source(call), self._dtype, editor)
        a, scale_a = self._activations[key]
        products: list[Node] = []
        biases = [arguments[name] for name in ("bias", "b_gate", "b_up") if name in arguments]
        for weight, bias in zip(_weights(call), biases, strict=True):
            b, scale_b = map(editor.transposed, self._weight(weight, call, editor))
            activation = None if products else arguments["activation"]
            epilogue = (bias, arguments.get("c"), activation, value(call).dtype)
            products.append(
                editor.call(ops.scaled_gemm.default, a, b, scale_a, scale_b, *epilogue, False)
            )
        # The gate's multiplication is left to Inductor, which joins it to the next quantisation.
        result = editor.call(aten.mul.Tensor, *products) if gated else products[0]
        call.replace_all_uses_with(result)
        erase_unused(call)
        return products

    def _origin(self, weight: Node, call: Node) -> tuple[int, Recipe] | None:
        """Find the input that a weight is a view or a cast of, and the matrix (N, K) within it."""
        dtype, views = value(weight).dtype, []
        while weight.target in WEIGHT_VIEWS and len(weight.all_input_nodes) == 1:
            views += [weight] * is_view(weight)
            weight = source(weight)
        whole = matrix = value(weight)
        if weight not in self._positions or whole.dtype not in DTYPES:
            return None
        try:
            for view in reversed(views):
                matrix = view.target(matrix, *view.args[1:])  # type: ignore[operator]
        except (RuntimeError, ValueError):  # it is a view only of a copy
            return None
        matrix = matrix if call.target is ops.gated_linear.default else matrix.T
        layout = matrix.shape, matrix.stride(), matrix.storage_offset() - whole.storage_offset()
        is_static = all(isinstance(x, int) for x in (*layout[1], layout[2]))
        if not (
            is_static and 1 in layout[1] and matrix.untyped_storage() is whole.untyped_storage()
        ):
            return None
        return self._positions[weight], Recipe(tuple(layout[0]), *layout[1:], dtype, self._dtype)

    def _weight(self, weight: Node, call: Node, editor: Editor) -> tuple[Node, Node]:
        """Return the inputs that hold a weight's values, as (N, K), and its scales, as (N, 1)."""
        key = self._origin(weight, call)
        assert key is not None
        if key not in self.weights:
            (n, k), name = key[1].shape, self._graph.find_nodes(op="placeholder")[key[0]].name
            with editor.fake_mode:
                values = value(weight).new_empty(n, k, dtype=self._dtype)
                scales = value(weight).new_empty(n, 1, dtype=torch.float32)
            self.weights[key] = (
                self._add_input(f"{name}_values", values),
                self._add_input(f"{name}_scales", scales),
            )
        return self.weights[key]

    def replace_unread_weights(self) -> dict[int, torch.Tensor]:
        """Give each input that only had its copy made the type of that copy's scales."""
        inputs, unread = self._graph.find_nodes(op="placeholder"), {}
        for (position, _), (_, scales) in self.weights.items():
            if not inputs[position].users:
                with value(scales).fake_mode:
                    unread[position] = torch.empty_like(value(scales))
                inputs[position].meta["val"] = unread[position]
        return unread

    def _add_input(self, name: str, fake: torch.Tensor) -> Node:
        with self._graph.inserting_after(self._graph.find_nodes(op="placeholder")[-1]):
            node = self._graph.placeholder(name)
        node.target, node.meta["val"] = node.name, fake  # the name has been made unique
        return node


def _weights(call: Node) -> list[Node]:
    arguments = arguments_of(call)
    return [arguments[name] for name in ("b", "w_gate", "w_up") if name in arguments]


def _layers(call: Node) -> list[str]:
    """Name the layer of each of the call's weights."""
    return [call.meta[ENTRY].layer, *([call.meta[UP_LAYER]] if UP_LAYER in call.meta else [])]


def _quantize_rows(x: Node, dtype: torch.dtype, editor: Editor) -> tuple[Node, Node]:
    """Quantise in torch's operations, so that Inductor does it in the kernel that computes `x`."""
    call, largest = editor.call, LIMITS[dtype_name(dtype)]
    wide = editor.cast(x, torch.float32)
    peak = call(aten.amax.default, call(aten.abs.default, wide), [1], True)
    scale = call(aten.clamp_min.default, call(aten.div.Tensor, peak, largest), SMALLEST_SCALE)
    values = call(aten.mul.Tensor, wide, call(aten.reciprocal.default, scale))
    if not dtype.is_floating_point:
        values = call(aten.round.default, values)
    # Inductor may take the peak before `x` is rounded to its type, and the values after.
    values = call(aten.clamp_max.default, call(aten.clamp_min.default, values, -largest), largest)
    return editor.cast(values, dtype), scale
