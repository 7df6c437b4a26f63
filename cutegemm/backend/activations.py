"""Recognising an activation by what it computes, however it is written.

`F.gelu`, transformers' `gelu_new` and `x * sigmoid(x)` all arrive as a few pointwise nodes. Those
are run, in float64, on every float16 and bfloat16, infinities and NaN included. A node that agrees
with one of the kernel's activations on all of these is that activation, and a near miss is not.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_scalar

from cutegemm.backend.nodes import (
    CAST,
    aten,
    is_contiguous,
    is_reshape,
    readers,
    same_shape,
    source,
    value,
)
from cutegemm.ops.activations import ACTIVATIONS, activate
from cutegemm.torch_private import without_fake_mode

# Relative to the input. It admits constants written to six digits, and is a twentieth of what
# separates the two GELUs. ReLU has no constant, and has to agree exactly.
TOLERANCE = 1e-5
FLOAT32_TOLERANCE = 1e-7  # for a product in float32, which would show more
FILLS: dict[object, int] = {aten.scalar_tensor.default: 0, aten.full.default: 1}  # which argument
OF_GELU = (math.pi, math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715)


class Activation(NamedTuple):
    name: str
    result: Node
    steps: frozenset[Node]  # all that the result is computed from, back to the input

    def is_sole_reader(self) -> bool:
        inside = {*self.steps, self.result}
        return all(inside.issuperset(readers(step)) for step in self.steps)

    def is_differentiated(self) -> bool:
        """Whether the backward pass reads the input, or anything short of the result."""
        return any(len(step.users) > len(readers(step)) for step in self.steps)


def fix_constants(graph: Graph) -> None:
    """Put GELU's constants and a norm's eps back in Dynamo's graph, so that those are recognised.

    With `dynamic=True` Dynamo makes an input of every float that it reads, even of `math.pi`. Any
    other float may be meant to change from call to call, and stays an input.
    """
    for node in graph.find_nodes(op="call_method", target="item"):
        number = node.meta.get("example_value")
        hint = getattr(getattr(number, "node", None), "hint", None)
        if not isinstance(hint, float):
            continue
        is_eps = any(after.target is torch.rsqrt for user in node.users for after in user.users)
        if is_eps or any(math.isclose(hint, x, rel_tol=1e-5) for x in OF_GELU):
            guard_scalar(number)


def find_activations(start: Node) -> list[Activation]:
    """The activations of `start`: first those that end in its own type, then those in float32."""
    dtype = value(start).dtype
    tolerance = FLOAT32_TOLERANCE if dtype == torch.float32 else TOLERANCE
    with without_fake_mode():
        inputs, references = _probes()
        found = [
            Activation(name, node, steps)
            for node, steps, outputs in _functions_of(start)
            if value(node).dtype in (dtype, torch.float32) and outputs is not inputs
            for name, reference in references.items()
            if _agrees(outputs, reference, inputs, tolerance * (name != "relu"))
        ]
    return sorted(found, key=lambda activation: value(activation.result).dtype != dtype)


def _agrees(
    outputs: torch.Tensor, reference: torch.Tensor, inputs: torch.Tensor, tolerance: float
) -> bool:
    """A sample comes first, because nearly every node fails on that already."""
    for part in (slice(None, None, 101), slice(None)):
        x, got, expected = inputs[part], outputs[part], reference[part]
        is_close = ((got - expected).abs() <= tolerance * x.abs()) & x.isfinite()
        if not (is_close | (got == expected) | (got.isnan() & expected.isnan())).all():
            return False
    return True


@functools.cache
def _probes() -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The inputs, and each activation of them."""
    bits = torch.arange(-(2**15), 2**15, device="cpu").to(torch.int16)
    x = torch.cat([bits.view(dtype).double() for dtype in (torch.float16, torch.bfloat16)])
    return x, {name: activate(name, x) for name in ACTIVATIONS}


def _functions_of(start: Node) -> Iterator[tuple[Node, frozenset[Node], torch.Tensor]]:
    """Each node that depends on `start` alone, element by element, and its value on the probes."""
    outputs = {start: _probes()[0]}
    steps: dict[Node, frozenset[Node]] = {start: frozenset()}
    pending = readers(start)
    while pending:
        node = pending.pop(0)
        if node in outputs or (result := _evaluate(node, outputs, value(start).dtype)) is None:
            continue
        inputs = [each for each in node.all_input_nodes if each in outputs]
        outputs[node] = result
        steps[node] = frozenset(inputs).union(*(steps[each] for each in inputs))
        pending += readers(node)
        yield node, steps[node], result


def _evaluate(node: Node, known: dict[Node, torch.Tensor], dtype: torch.dtype) -> Any:
    """None if the node is not pointwise, or needs a value that is not known yet."""
    if is_reshape(node):
        return known.get(source(node))
    if node.target is CAST:
        # Casts to these types round no more than the product's own result is rounded.
        harmless = node.args[1] in (dtype, torch.float32, torch.float64)
        return known[source(node)].double() if harmless else None
    tags = getattr(node.target, "tags", ())
    if torch.Tag.pointwise not in tags or torch.Tag.nondeterministic_seeded in tags:
        return None
    inputs: dict[Node, Any] = {}
    for each in node.all_input_nodes:
        inputs[each] = known.get(each) if each in known else constant_of(each)
        broadcast = each in known and not same_shape(value(each).shape, value(node).shape)
        if inputs[each] is None or broadcast:
            return None
    if not isinstance(value(node), torch.Tensor):
        return None
    strides = (value(each).stride() for each in inputs if each in known)
    if not (is_contiguous(node) or all(same_shape(x, value(node).stride()) for x in strides)):
        return None
    args, kwargs = map_arg((node.args, node.kwargs), inputs.__getitem__)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def constant_of(node: Node) -> torch.Tensor | None:
    position = FILLS.get(node.target)
    if position is None or isinstance(node.args[position], Node):
        return None
    constant = torch.tensor(node.args[position], dtype=value(node).dtype, device="cpu")
    return constant.double() if constant.is_floating_point() else constant
