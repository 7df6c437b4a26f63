"""`torch.ops.cutegemm`: each op's schema, and what it does at each of the dispatcher's levels.

From the top: autocast casts the arguments, autograd records the call or refuses it, and then the
call runs or, on fake tensors, only describes its result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

from cutegemm.integration import autocast, autograd, fakes, runners

Level = Callable[..., Any]

eval_frame = torch._C._dynamo.eval_frame

GEMM = (
    "Tensor a, Tensor b, Tensor? bias=None, Tensor? c=None, str? activation=None, "
    "float alpha=1., float beta=1., ScalarType? out_dtype=None"
)
GATED = 'Tensor x, Tensor w_gate, Tensor w_up, str? activation="silu"'
SCALED = (
    "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias=None, Tensor? c=None, "
    "str? activation=None, ScalarType? out_dtype=None, bool fast_accum=False"
)
GROUPED = (
    "Tensor a, Tensor b, Tensor? offs, Tensor? scale_a=None, Tensor? scale_b=None, "
    "ScalarType? out_dtype=None, bool fast_accum=False"
)
QUANTIZE = 'Tensor x, ScalarType dtype, str recipe="row"'
TWO, THREE = "(Tensor, Tensor)", "(Tensor, Tensor, Tensor)"

# 16-bit products take either order at full speed, so Inductor may lay their operands out as it
# does for `mm`. Held to exact strides, it would compute a gradient once more for its transpose.
ANY_LAYOUT = torch.Tag.flexible_layout
AS_TRACED = torch.Tag.needs_exact_strides

# Ordinary tensors on a GPU, with nothing between autograd and the kernel.
_PLAIN = (DispatchKeySet(DispatchKey.AutogradCUDA) | DispatchKeySet(DispatchKey.CUDA)).raw_repr()

_library = torch.library.Library("cutegemm", "DEF")


def _define(
    schema: str, layout: torch.Tag, run: Level, fake: Level, record: Level, cast: Level | None
) -> None:
    """`torch.library.custom_op` would do the same, for more host time a call."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, layout))
    op = getattr(torch.ops.cutegemm, name).default
    # The dispatcher drops trailing arguments that have their default values.
    defaults = tuple(argument.default_value for argument in op._schema.arguments)

    def complete(level: Level) -> Level:
        return _untraced(lambda *arguments: level(*arguments, *defaults[len(arguments) :]))

    @_untraced
    def on_autograd(keys: DispatchKeySet, *arguments: Any) -> Any:
        arguments += defaults[len(arguments) :]
        if forward_ad._current_level >= 0:
            _refuse_tangents(arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return record(*arguments)
        if keys.raw_repr() == _PLAIN:  # as in every call that Inductor's code makes
            return run(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    # On every device, so that a tensor on the CPU gets the call's own explanation.
    _library.impl(name, complete(run), "CompositeExplicitAutograd")
    _library.impl(name, on_autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(op, complete(fake), lib=_library)
    if cast is not None:
        for key in (DispatchKey.AutocastCUDA, DispatchKey.AutocastCPU):
            _library.impl(name, complete(_on_autocast(op, cast, key)), key.name)


def _untraced(level: Level) -> Level:
    """Keep Dynamo out of it and of all that it calls, should the op run after a graph break.

    Unlike `torch.compiler.disable`, this neither imports Dynamo nor costs anything a call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(level.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return level


def _on_autocast(op: Level, cast: Level, key: DispatchKey) -> Level:
    def on_autocast(*arguments: Any) -> Any:
        arguments = cast(*arguments)
        with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(key)):
            return op(*arguments)

    return on_autocast


def _refuse_tangents(arguments: tuple) -> None:
    for argument in arguments:
        if torch.is_tensor(argument) and forward_ad.unpack_dual(argument).tangent is not None:
            raise NotImplementedError("cutegemm has no forward-mode derivatives: use reverse mode")


def _register() -> None:
    for name, signature, layout, cast in (
        ("gemm", f"({GEMM}) -> Tensor", ANY_LAYOUT, autocast.gemm),
        ("gemm_keeping", f"({GEMM}) -> {TWO}", ANY_LAYOUT, autocast.gemm),
        ("gated_linear", f"({GATED}) -> Tensor", ANY_LAYOUT, autocast.gated),
        ("gated_linear_keeping", f"({GATED}) -> {THREE}", ANY_LAYOUT, autocast.gated),
        ("grouped_gemm", f"({GROUPED}) -> Tensor", ANY_LAYOUT, autocast.grouped),
        ("scaled_gemm", f"({SCALED}) -> Tensor", AS_TRACED, None),
        ("quantize", f"({QUANTIZE}) -> {TWO}", AS_TRACED, None),
    ):
        run, fake, record = (getattr(level, name) for level in (runners, fakes, autograd))
        _define(name + signature, layout, run, fake, record, cast)

    for name, parameters in (("gemm", GEMM), ("scaled_gemm", SCALED), ("grouped_gemm", GROUPED)):
        run, fake = (level.into_out(getattr(level, name)) for level in (runners, fakes))
        schema = f"{name}_out(Tensor(a!) out, {parameters}) -> ()"
        _define(schema, AS_TRACED, run, fake, autograd.into_out, None)


_register()
