"""Registers an operator in `torch.ops.cutegemm`, at each of the dispatcher's levels.

From the top: autocast casts the arguments, autograd records the call or refuses it, and then the
call runs or, on fake tensors, only describes its result. `torch.library.custom_op` would do the
same, for more host time a call.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from cutegemm import torch_private
from cutegemm.ops import checkpoint_policies, rehearsal
from cutegemm.ops.alignment import example
from cutegemm.ops.operator import Operator, refuse_gradient
from cutegemm.torch_private import DispatchKey, DispatchKeySet

SCHEMA_TYPES = {
    Tensor: "Tensor",
    float: "float",
    int: "int",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}

_library = torch.library.Library("cutegemm", "DEF")


def plain_key_sets() -> frozenset[int]:
    """List the dispatch keys of dense tensors, made in inference mode or out of it.

    A tensor with any other key is not what its memory holds: it may be negated, or have no memory.
    """
    sets = []
    for device in ("CPU", "CUDA"):
        for more in ((), ("ADInplaceOrView", f"Autograd{device}")):
            sets.append(_key_set(device, f"Autocast{device}", *more))
    return frozenset(sets)


def _key_set(*names: str) -> int:
    keys = (DispatchKeySet(getattr(DispatchKey, name)) for name in names)
    return functools.reduce(DispatchKeySet.__or__, keys).raw_repr()


_ON_A_GPU = _key_set("AutogradCUDA", "CUDA")  # with nothing between autograd and the kernel


def register(declaration: type[Operator], run: Callable, function: Any) -> list[str]:
    """Define the operator's custom ops, and return their names."""
    variants = [
        "",
        *["_keeping"] * bool(declaration.saved_outputs),
        *["_out"] * declaration.has_out,
    ]
    return [_Op(declaration, variant, run, function).name for variant in variants]


class _Op:
    """One of an operator's ops: the plain one, the one that saves, or the one with `out`."""

    def __init__(
        self, declaration: type[Operator], variant: str, run: Callable, function: Any
    ) -> None:
        self.declaration, self.run, self.function = declaration, run, function
        self.name = declaration.name + variant
        self.saves, self.writes = variant == "_keeping", variant == "_out"
        self.count = (
            declaration.results and declaration.results + declaration.saved_outputs * self.saves
        )
        # The dispatcher drops trailing arguments that have their default values.
        self.defaults = (None,) * self.writes + tuple(x.default for x in declaration.parameters())
        any_layout = declaration.any_layout and not self.writes
        layout = torch.Tag.flexible_layout if any_layout else torch.Tag.needs_exact_strides
        _library.define(self._schema(), tags=(torch.Tag.pt2_compliant_tag, layout))
        packet = getattr(torch.ops.cutegemm, self.name)
        self.op = packet.default

        _library.impl(self.name, self._level(self._compute), "CompositeExplicitAutograd")
        _library.impl(self.name, self._on_autograd(), "Autograd", with_keyset=True)
        torch.library.register_fake(self.op, self._level(self._describe), lib=_library)
        register_flop_formula(packet, get_raw=True)(lambda *xs, **_: self._call(xs).flops())
        if self.writes:  # torch's own fallback fails on an op that returns nothing
            _library.impl(self.name, self._level(self._resolve_negation), "Negative")
        else:
            checkpoint_policies.register(_library, self.op, lambda xs: self._call(xs).as_aten())
            for key in ("AutocastCUDA", "AutocastCPU"):
                _library.impl(self.name, self._level(self._cast), key)

    def _schema(self) -> str:
        parameters = ["Tensor(a!) out"] * self.writes
        optional: dict[Any, str] = {kind | None: f"{name}?" for kind, name in SCHEMA_TYPES.items()}
        for field in self.declaration.parameters():
            default = "" if field.default is dataclasses.MISSING else f"={field.default!r}"
            parameters.append(f"{(SCHEMA_TYPES | optional)[field.type]} {field.name}{default}")
        if self.count is None:
            return f"{self.name}({', '.join(parameters)}) -> Tensor[]"
        results = "" if self.writes else ", ".join(["Tensor"] * self.count)
        return f"{self.name}({', '.join(parameters)}) -> ({results})"

    def _level(self, method: Callable[[tuple], Any]) -> Callable:
        return torch_private.untraced(lambda *xs: method(xs + self.defaults[len(xs) :]))

    def _call(self, arguments: tuple) -> Operator:
        arguments = (*arguments, *self.defaults[len(arguments) :])
        out = arguments[0] if self.writes else None
        return self.declaration(*arguments[self.writes :], out=out, saves=self.saves)

    def _returned(self, outputs: Any) -> Any:
        """Autograd may have asked for saved outputs that this op does not return."""
        if self.writes:
            return None
        if self.count is None:
            return list(outputs)
        return outputs[0] if self.count == 1 else tuple(outputs[: self.count])

    def _cast(self, arguments: tuple) -> Any:
        lowered, fields = self._call(arguments).autocast(), self.declaration.parameters()
        pairs = zip(arguments, fields, strict=True)
        arguments = tuple(autocast(x) if field.name in lowered else x for x, field in pairs)
        with torch_private.without_autocast():
            return self.op(*arguments)

    def _on_autograd(self) -> Callable:
        @torch_private.untraced
        def on_autograd(keys: Any, *arguments: Any) -> Any:
            arguments += self.defaults[len(arguments) :]
            if torch_private.is_forward_ad_on():
                _refuse_tangents(arguments)
            if torch.is_grad_enabled() and torch_private.any_requires_grad(*arguments):
                if self.writes:
                    refuse_gradient("a call with out=", to_train="use its result instead")
                return self._returned(self.function.apply(*arguments, self._redispatch, self.saves))
            if keys.raw_repr() == _ON_A_GPU:  # as in every call that Inductor's code makes
                return self._compute(arguments)
            with torch_private.below_autograd():
                return self.op.redispatch(keys & torch_private.AFTER_AUTOGRAD, *arguments)

        return on_autograd

    def _redispatch(self, arguments: tuple, out: None, saves: bool) -> tuple[Tensor, ...]:
        op = getattr(torch.ops.cutegemm, self.declaration.name + "_keeping" * saves).default
        with torch_private.below_autograd():
            results = op(*arguments)
        return (results,) if isinstance(results, Tensor) else results

    def _resolve_negation(self, arguments: tuple) -> None:
        if arguments[0].is_neg():
            raise ValueError("out is a lazily negated view: pass another out, or none")
        self.op(*(x.resolve_neg() if isinstance(x, Tensor) else x for x in arguments))

    def _compute(self, arguments: tuple) -> Any:
        if not self.writes:
            return self._returned(self.run(arguments, None, self.saves))
        out, arguments = arguments[0], arguments[1:]
        try:
            self.run(arguments, out, False)
            return None
        except ValueError:
            # Given `out=a.clone()`, Inductor drops the copy, and the call refuses the overlap.
            # Nothing has been written, and any other refusal will come again.
            storage = out.untyped_storage()
        shared = (isinstance(x, Tensor) and x.untyped_storage() is storage for x in arguments)
        apart = (x.clone() if s else x for x, s in zip(arguments, shared, strict=True))
        self.run(tuple(apart), out, False)
        return None

    def _describe(self, arguments: tuple) -> Any:
        """The checks run on the sizes of the example that is being traced.

        On symbols, each comparison would become a guard, and another size a recompilation. What the
        example does not show is still checked by the call itself, when it runs.
        """
        call = self._call(arguments)
        shapes: dict[str, Any] = {name: [*map(example, x.shape)] for name, x in call.tensors()}
        if not any(None in shape for shape in shapes.values()):
            stand_ins = {name: x.new_empty(shapes[name]) for name, x in call.tensors()}
            dataclasses.replace(call, **stand_ins).validate()
        rehearsal.note(call)
        return self._returned([output.empty(arguments[0]) for output in call.outputs()])


def autocast(tensor: Any) -> Any:
    """Cast to autocast's type, if it is on for the tensor's device. float64 stays, as in torch."""
    if tensor is None or tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return tensor
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _refuse_tangents(arguments: tuple) -> None:
    for argument in arguments:
        if torch.is_tensor(argument) and forward_ad.unpack_dual(argument).tangent is not None:
            raise NotImplementedError("cutegemm has no forward-mode derivatives: use reverse mode")
