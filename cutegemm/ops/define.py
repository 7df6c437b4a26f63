"""Makes a callable of an operator's declaration, and decides which way each call goes.

Plain tensors that nothing watches go straight to `run`, through autograd if it records. A repeated
call then finds its launcher by one lookup. DTensors are taken apart into their shards. All else
goes through the custom op.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from cutegemm import torch_private
from cutegemm.gpu import missing_gpu
from cutegemm.kernels.parts.hardware import TMA_ALIGNMENT
from cutegemm.ops import custom_op, overlap, rehearsal
from cutegemm.ops.operator import Operator, Output, check_tensor
from cutegemm.ops.repeats import Known, Repeats
from cutegemm.ops.splits import call_sharded, declare, is_sharded
from cutegemm.runtime.driver import context_id, describe_stream
from cutegemm.torch_private import (
    count_dispatch_modes,
    dispatch_keys,
    is_any_autocast_enabled,
    is_forward_ad_on,
    is_jit_tracing,
    is_transforming,
)

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
PLAIN_KEYS = custom_op.plain_key_sets()
LOW_ADDRESS = 2**40  # a storage with no memory gives its tensors' offsets as their addresses

definitions: dict[str, "Definition"] = {}  # by their custom ops' names
_everyone: list["Definition"] = []


def forget_calls() -> None:
    """Have every operator check and plan its calls again."""
    for definition in _everyone:
        definition.repeats.clear()


def define(declaration: type[Operator]) -> "Definition":
    _everyone.append(definition := Definition(declaration))
    if declaration.name and declaration.decompose is None:
        names = custom_op.register(declaration, definition.run, definition.function)
        definitions.update(dict.fromkeys(names, definition))
    return definition


class Definition:
    """What `define` makes of a declaration."""

    def __init__(self, declaration: type[Operator]) -> None:
        self.declaration, self.repeats = declaration, Repeats(declaration)
        self.function = _autograd_function(declaration)
        self._record = torch_private.direct_apply(self.function)
        self._sharded_name = declare(declaration, self.call)
        self._tensors = [
            (i, declaration.spoken.get(field.name, field.name), field.type is Tensor)
            for i, field in enumerate(declaration.parameters())
            if field.type in (Tensor, Tensor | None)
        ]

    def call(self, arguments: tuple, out: Tensor | None = None) -> Sequence[Tensor]:
        """Return the results, given the operator's fields in order."""
        if (
            is_dynamo_compiling()
            or is_any_autocast_enabled()
            or count_dispatch_modes()
            or is_jit_tracing()
            or is_transforming()
            or is_forward_ad_on()
        ):
            return self._dispatch(arguments, out)
        known, key, tensors = self.repeats.find(arguments, out, False)
        if known is None:
            if not all(map(_is_plain, tensors)):
                return self._dispatch(arguments, out)
            known = self._learn(arguments, out, False, key, tensors)
        if not (known.requires_grad and is_grad_enabled()):
            return self.run(arguments, out, False, known)
        if out is not None:
            return self._dispatch(arguments, out)
        return self._record(*arguments, functools.partial(self.run, known=known), False)

    def run(
        self, arguments: tuple, out: Tensor | None, saves: bool, known: Known | None = None
    ) -> list[Tensor]:
        """Compute the outputs, below autograd. `known` is that of the call that saves nothing."""
        if known is None or saves:
            known, key, tensors = self.repeats.find(arguments, out, saves)
            if known is None and rehearsal.is_on():
                rehearsal.note(call := self.declaration(*arguments, out=out, saves=saves))
                return [output.empty(arguments[0]) for output in call.outputs()]
            known = known or self._learn(arguments, out, saves, key, tensors)
        _, _, positions, outputs, gpu, setting, launchers = known
        values, bits, is_usual = [*arguments], 0, out is None
        for i in positions:
            values[i] = address = arguments[i].data_ptr()
            bits |= address
            is_usual = is_usual and address >= LOW_ADDRESS
        if gpu is None or not is_usual:  # what the guard does not tell is checked in every call
            call = self.declaration(*arguments, out=out, saves=saves)
            overlap.check_memory(call)
            if out is not None:
                overlap.check_apart(call)
                torch.autograd.graph.increment_version(out)
                bits |= out.data_ptr()
            if gpu is None:
                return _run_reference(call, outputs)
        if torch_private.current_gpu() != gpu:
            with torch.cuda.device(gpu):
                return self.run(arguments, out, saves, known)

        stream = torch_private.current_stream(gpu)
        kind: Any = context_id(gpu, stream)
        if setting:
            kind = kind, setting()
        if bits % TMA_ALIGNMENT:
            residues = [values[i] % TMA_ALIGNMENT for i in positions]
            kind = kind, *residues, out is not None and out.data_ptr() % TMA_ALIGNMENT
        if (launch := launchers.get(kind)) is None:
            call = self.declaration(*arguments, out=out, saves=saves)
            launch = launchers[kind] = call.launcher(call.plan(describe_stream(gpu, stream)))
        outs = []
        for shape, strides, dtype in outputs:
            outs.append(
                torch_private.allocate_on_gpu(shape, strides, dtype) if out is None else out
            )
            values.append(outs[-1].data_ptr())
        launch(arguments, values, stream)
        return outs

    def _learn(self, arguments: tuple, out: Any, saves: bool, key: tuple, tensors: list) -> Known:
        call = self.declaration(*arguments, out=out, saves=saves)
        known = Known.of(arguments, tensors, *_prepare(call), call.setting())
        if all(map(_is_plain, tensors)):  # so the tensors of a repeat are known to be plain too
            self.repeats.add(key, known)
        return known

    def _dispatch(self, arguments: tuple, out: Tensor | None) -> Sequence[Tensor]:
        sharded = out is not None and is_sharded(out)
        for i, name, required in self._tensors:
            if ((x := arguments[i]) is not None or required) and type(x) not in PLAIN_TYPES:
                check_tensor(name, x)
                sharded = sharded or is_sharded(x)
        if sharded:
            return call_sharded(self._sharded_name, arguments, out)
        if self.declaration.decompose is not None:
            return self.declaration.decompose(*arguments)
        if out is None:
            results = getattr(torch.ops.cutegemm, self.declaration.name).default(*arguments)
            return (results,) if isinstance(results, Tensor) else results
        check_tensor("out", out)
        getattr(torch.ops.cutegemm, f"{self.declaration.name}_out").default(out, *arguments)
        return (out,)


def _is_plain(x: Any) -> bool:
    """Whether a tensor's values are just what its address, shape and strides say."""
    return type(x) in PLAIN_TYPES and dispatch_keys(x).raw_repr() in PLAIN_KEYS


def _prepare(call: Operator) -> tuple[list[Output], int | None]:
    """Check a new call. Return its outputs, and the GPU whose kernels compute them, if one does."""
    call.validate()
    (first, device), *_ = ((call.say(name), x.device) for name, x in call.tensors())
    for name, tensor in call.tensors():
        if tensor.device != device:
            raise ValueError(
                f"{call.say(name)} is on {tensor.device} but {first} is on {device}: "
                f"pass {call.say(name)}.to({first}.device)"
            )
    overlap.check_memory(call)
    if call.out is not None and call.out.numel():
        overlap.check_distinct_elements(call.out)
    outputs = call.outputs()
    has_kernel = _has_kernels(device) and all(0 not in output.shape for output in outputs)
    return outputs, device.index if has_kernel and not call.composite else None


@functools.cache
def _has_kernels(device: torch.device) -> bool:
    if device.type == "cpu":
        return False
    reason = missing_gpu(index=device.index) if device.type == "cuda" else "it is no CUDA GPU"
    if reason:
        warnings.warn(
            f"cutegemm computes in plain torch on {device}, which is slow: {reason}", stacklevel=1
        )
    return not reason


def _run_reference(call: Operator, outputs: list[Output]) -> list[Tensor]:
    with torch.no_grad(), torch_private.without_autocast():
        if call.composite:
            return call.reference()
        like = next(call.tensors())[1]
        outs = [output.empty(like) for output in outputs] if call.out is None else [call.out]
        return [out.copy_(exact) for out, exact in zip(outs, call.reference(), strict=True)]


def _autograd_function(declaration: type[Operator]) -> type[torch.autograd.Function]:
    """The saved tensors are outputs, not hidden copies, so that second derivatives reach them.

    After the operator's arguments it takes a function like `run`, and whether to save regardless.
    """
    names = [field.name for field in declaration.parameters()]

    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        arguments, (run, saves) = inputs[:-2], inputs[-2:]
        call = declaration(*arguments)
        call.saves = call.needs_saved_outputs() or saves
        outputs = run(arguments, None, call.saves)
        ctx.needs = declaration(*ctx.needs_input_grad[:-2])
        ctx.set_materialize_grads(False)
        call.save(ctx, ctx.needs, outputs)
        return tuple(outputs)

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *map(declaration.backward(ctx, ctx.needs, *grads).get, names), None, None

    methods: dict[str, Callable] = {"forward": forward, "backward": backward}
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type(declaration.__name__, (torch.autograd.Function,), members)
