"""Writes a call's own epilogue, and pointwise nodes after it, as a chain: see parts/chains.py."""

import copy
from typing import Any

import torch
from torch.fx import Node

from cutegemm.backend.activations import constant_of
from cutegemm.backend.editor import Editor
from cutegemm.backend.entries import arguments_of
from cutegemm.backend.nodes import (
    CAST,
    aten,
    family,
    is_backward,
    is_contiguous,
    is_pointwise,
    is_reshape,
    same_shape,
    source,
    value,
)
from cutegemm.kernels.gemm.terms import CHAIN_LOADS
from cutegemm.kernels.parts import chains
from cutegemm.ops.chained_gemm import MOST_TILES
from cutegemm.ops.product import DTYPES
from cutegemm.torch_private import without_fake_mode

ops = torch.ops.cutegemm
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
LOGIC = {f"{x}_{y}": f"logical_{y}" for x in ("logical", "bitwise") for y in ("and", "or", "not")}
FORMULAS = {
    **{name: f"{name}({{0}})" for name in (*chains.UNARY, "relu") if name != "narrow"},
    **{name: f"{name}({{0}}, {{1}})" for name in chains.BINARY},
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "rsub": "{1} - {0}",
    "clamp_min": "maximum({0}, {1})",
    "clamp_max": "minimum({0}, {1})",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "sigmoid_backward": "{0} * {1} * (1 - {1})",
}
POWERS = {1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}", 0.5: "sqrt({0})", -1: "reciprocal({0})"}
MOST_DEPTH = 16
MOST_STEPS = 48  # a longer chain would take longer than the product


class Unfit(Exception):
    """A node cannot be a part of the chain."""


class ChainWriter:
    def __init__(self, call: Node) -> None:
        self._call, self._arguments = call, arguments_of(call)
        self._lines: list[str] = []
        self._names: dict[Node, str] = {}
        self._loads: dict[Node, tuple] = {}  # with the shape that each is viewed as
        self._depth = 0  # of the operands that are being computed instead of loaded

    @staticmethod
    def after(call: Node, rounded: bool = False) -> "ChainWriter":
        """Start with the call's own terms."""
        if call.target not in (ops.gemm.default, ops.gated_linear.default):
            raise Unfit
        columns, writer = value(call).shape[1], ChainWriter(call)
        if (
            not isinstance(columns, int)
            or columns % 8
            or value(call).dtype != value(source(call)).dtype
        ):
            raise Unfit
        given = writer._arguments

        def term(name: str, form: str) -> str:
            return form.format(writer._load(given[name])) if given.get(name) else ""

        def factor(name: str) -> str:
            return "" if given.get(name, 1) == 1 else f" * {float(given[name])!r}"

        x = f"x{factor('alpha')}{term('bias', ' + {}')}{term('b_gate', ' + {}')}"
        x += term("c", " + {}" + factor("beta"))
        if given["activation"] or given.get("gamma") or "w_up" in given:
            x = f"{given['activation'] or ''}({x})"
        if call.target is ops.gated_linear.default:
            x += f" * (up{term('b_up', ' + {}')})"
        x += term("gamma", " * {}") + term("post_residual", " + {}")
        writer._names[call] = writer._assign(f"narrow({x})" if rounded else x)
        return writer

    def text(self) -> str:
        return "; ".join(self._lines)

    def can_express(self, node: Node) -> bool:
        """Add the node to the chain, if that is possible."""
        before = copy.copy(self._lines), copy.copy(self._names), copy.copy(self._loads)
        try:
            self.express(node)
        except Unfit:
            self._lines, self._names, self._loads = before
        return node in self._names

    def express(self, node: Node) -> str:
        """Return the name of a node that has an element for each of the call's."""
        if node not in self._names:
            if not self._is_whole(node):
                raise Unfit
            if is_reshape(node):
                self._names[node] = self._operand(source(node), source(node))
            else:
                self._names[node] = self._assign(self._formula(node))
        return self._names[node]

    def loaded(self) -> dict[Node, str]:
        return dict(zip(self._loads, CHAIN_LOADS, strict=False))

    def call(self, editor: Editor, names: list[str], reduction: str | None) -> Node:
        """Add the call whose outputs are the named values."""
        text = "; ".join([*self._lines, *(f"store({name})" for name in names[1:]), names[0]])
        given, loads = self._arguments, [editor.viewed(*load) for load in self._loads.items()]
        if "w_up" in given:
            operands = given["x"], *(editor.transposed(given[x]) for x in ("w_gate", "w_up"))
        else:
            operands = given["a"], given["b"], None
        return editor.call(ops.chained_gemm.default, *operands, text, reduction, *loads)

    def _assign(self, formula: str) -> str:
        if formula.isidentifier():
            return formula
        if len(self._lines) >= MOST_STEPS:
            raise Unfit
        self._lines.append(f"v{len(self._lines)} = {formula}")
        return f"v{len(self._lines) - 1}"

    def _is_whole(self, node: Node) -> bool:
        fake = value(node)
        return (
            isinstance(fake, torch.Tensor)
            and fake.dtype in (value(self._call).dtype, torch.float32, torch.bool)
            and same_shape([fake.numel()], [value(self._call).numel()])
            and is_contiguous(node)
        )

    def _formula(self, node: Node) -> str:
        name, arguments = getattr(family(node), "__name__", ""), node.args
        if node.target is CAST:
            return (
                self._truth(arguments[0], node)
                if arguments[1] == torch.bool
                else self._number(arguments[0], node)
            )
        if getattr(aten, name, None) is not family(node) or node.kwargs or not name:
            raise Unfit
        if name in LOGIC or (name == "mul" and value(node).dtype == torch.bool):
            truths = ", ".join(self._truth(x, node) for x in arguments)
            return f"{LOGIC.get(name, 'logical_and')}({truths})"
        if name in COMPARISONS:
            return FORMULAS[name].format(*(self._compared(x, node) for x in arguments))
        if value(node).dtype == torch.bool:
            raise Unfit
        if name == "where":
            yes, no = (self._number(x, node) for x in arguments[1:])
            return f"where({self._truth(arguments[0], node)}, {yes}, {no})"
        if name == "clamp":
            x = self._number(arguments[0], node)
            for bound, limit in zip(arguments[1:], ("maximum", "minimum"), strict=False):
                x = x if bound is None else f"{limit}({x}, {self._number(bound, node)})"
            return x
        if name == "pow" and isinstance(arguments[0], Node) and arguments[1] in POWERS:
            return POWERS[arguments[1]].format(self._number(arguments[0], node))  # type: ignore[index]
        if name not in FORMULAS or len(arguments) != 1 + ("{1}" in FORMULAS[name]):
            raise Unfit
        return FORMULAS[name].format(*(self._number(x, node) for x in arguments))

    def _number(self, argument: Any, reader: Node) -> str:
        name = self._operand(argument, reader)
        return f"where({name}, 1, 0)" if _dtype(argument) == torch.bool else name

    def _truth(self, argument: Any, reader: Node) -> str:
        name = self._operand(argument, reader)
        return name if _dtype(argument) == torch.bool else f"ne({name}, 0)"

    def _compared(self, argument: Any, reader: Node) -> str:
        """torch compares rounded values, and rounds a number to the tensor's type."""
        is_narrow = (
            _dtype(argument if isinstance(argument, Node) else reader.args[0])
            == value(self._call).dtype
        )
        return (
            f"narrow({self._number(argument, reader)})"
            if is_narrow
            else self._number(argument, reader)
        )

    def _operand(self, argument: Any, reader: Node) -> str:
        """Name a number, a step of the chain or a load."""
        if isinstance(argument, Node) and _dtype(argument) in DTYPES:
            with without_fake_mode():
                fill = constant_of(argument)
                argument = argument if fill is None else fill.item()
        if isinstance(argument, int | float):
            return f"({float(argument)!r})" if argument < 0 else repr(float(argument))
        if not isinstance(argument, Node) or not isinstance(value(argument), torch.Tensor):
            raise Unfit
        if argument in self._names:
            return self._names[argument]
        if self._follows_call(argument):
            return self.express(argument)
        is_tile = same_shape(value(argument).shape, value(reader).shape)
        if is_tile and self._compute(argument):
            return self._names[argument]
        if is_tile and is_pointwise(argument) and len(argument.users) == 1:
            raise Unfit  # Inductor would need a kernel to store it
        shape, columns = value(reader).shape, value(self._call).shape[1:]
        if not (
            is_tile or same_shape(shape[-1:], columns) or same_shape([value(argument).numel()], [1])
        ):
            raise Unfit
        return self._load(argument, shape)

    def _compute(self, operand: Node) -> bool:
        """Add an operand to the chain, if it is a function of one tile, such as a saved input."""
        if self._depth == 0:
            alone = ChainWriter(self._call)
            alone._depth = 1
            if not alone.can_express(operand) or alone._count_tiles() > 1:
                return False
        self._depth += 1
        is_added = self._depth <= MOST_DEPTH and self.can_express(operand)
        self._depth -= 1
        return is_added

    def _load(self, node: Node, among: Any = None) -> str:
        """`among` is the shape that the node is broadcast to, if that is not the call's."""
        fake, result = value(node), value(self._call)
        among = result.shape if among is None else among
        if same_shape([fake.numel()], [1]):
            shape: tuple = (1,)
        elif same_shape(fake.shape[-1:], result.shape[1:]) and same_shape(
            [fake.numel()], result.shape[1:]
        ):
            shape = result.shape[1:]
        elif same_shape(fake.shape, (*among[:-1], 1)) and same_shape(among[-1:], result.shape[1:]):
            shape = result.shape[0], 1
        elif same_shape(fake.shape, among) and fake.dtype == result.dtype:
            shape = result.shape
        else:
            raise Unfit
        # In the backward pass, waiting for an operand would keep the product's own in memory.
        is_late = is_backward(node) and node > self._call
        if (
            fake.dtype not in DTYPES
            or fake.device != result.device
            or is_late
            or not is_contiguous(node)
        ):
            raise Unfit
        self._loads.setdefault(node, tuple(shape))
        if len(self._loads) > len(CHAIN_LOADS) or self._count_tiles() > MOST_TILES:
            raise Unfit
        return CHAIN_LOADS[list(self._loads).index(node)]

    def _count_tiles(self) -> int:
        return sum(len(x) == 2 and not same_shape(x[1:], [1]) for x in self._loads.values())

    def _follows_call(self, node: Node) -> bool:
        pending, seen = [node], set()
        while pending:
            if (node := pending.pop()) is self._call:
                return True
            if node > self._call and node not in seen:
                seen.add(node)
                pending += node.all_input_nodes
        return False


def _dtype(argument: Any) -> torch.dtype | None:
    return getattr(value(argument), "dtype", None) if isinstance(argument, Node) else None
