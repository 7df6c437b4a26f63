"""Turns an operator's calls, one for each size, into a short list of tapes.

Each size is planned and launched as in Python, so it gets the same kernel with the same arguments.
Neighbouring sizes mostly differ in a few words that rise evenly, and then share a tape.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cutegemm.export.recorder import Function, Tape
from cutegemm.ops.attention_call import AttentionCall
from cutegemm.ops.operator import Launch, Operator
from cutegemm.runtime.cache import Kernel
from cutegemm.runtime.device import Device

APART = 2**44  # the addresses that stand for a call's tensors
WORKSPACE_ALIGNMENT = 256  # of each temporary within it


class NeedsTorch(ValueError):
    """A launcher copies a tensor with torch, which a library cannot do."""


class Span(NamedTuple):
    """At a size in the span, the call's words are `tape + (size - first) * slopes`, in 32 bits."""

    first: int
    last: int
    tape: np.ndarray
    slopes: np.ndarray
    addresses: np.ndarray  # rows of (word, pointer): the 64 bits there are an offset from it
    workspace_bytes: int  # the most


class _Temporary(NamedTuple):
    address: int

    def data_ptr(self) -> int:
        return self.address


class _Workspace:
    """Lays a launcher's temporaries end to end."""

    def reset(self, address: int) -> None:
        self.address, self.size = address, 0

    def __call__(self, shape: tuple, strides: tuple, dtype: torch.dtype) -> _Temporary:
        start = self.size + -self.size % WORKSPACE_ALIGNMENT
        self.size = start + _extent(shape, strides, dtype)
        return _Temporary(self.address + start)


class _NoCopies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.data_ptr:
            raise NeedsTorch("the call first copies a tensor that TMA cannot address")
        return func(*args, **(kwargs or {}))


def _extent(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> int:
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else (last + 1) * dtype.itemsize


def extents(call: Operator) -> list[int]:
    """List the bytes of a call's tensors, in the order of its pointers: inputs, then outputs."""
    inputs = [(x.shape, x.stride(), x.dtype) for _, x in call.tensors()]
    return [_extent(*layout) for layout in (*inputs, *call.outputs())]


def _launcher(call: Any, device: Device, kernels: list[Kernel], workspace: _Workspace) -> Launch:
    given = {"kernels": kernels} if isinstance(call, AttentionCall) else {"kernel": kernels[0]}
    return call.launcher(call.plan(device), allocate=workspace, **given)


def _launch(call: Operator, launch: Launch, pointers: Iterable[int], stream: Any) -> None:
    arguments, left = call.arguments(), iter(pointers)
    values = [next(left) if isinstance(x, Tensor) else x for x in arguments]
    with _NoCopies():
        launch(arguments, [*values, *left], stream)


def check_launch(call: Operator, device: Device) -> None:
    """Raise `NeedsTorch` if that is so, and compile nothing."""
    workspace, kernels = _Workspace(), [lambda *_: None] * len(call.kernels(device))
    workspace.reset(0)
    _launch(call, _launcher(call, device, [*kernels], workspace), [0] * len(extents(call)), 0)


def record(
    size: int, call: Operator, device: Device, kernels: list[Kernel], functions: dict[Function, int]
) -> Span:
    """Launch twice, at other addresses. The words that change show where each pointer goes."""
    workspace, sizes, tapes = _Workspace(), extents(call), []
    launch = _launcher(call, device, kernels, workspace)
    for moved in (0, 1):
        *pointers, last = (APART * (1 + moved * (i + 1)) for i in range(len(sizes) + 1))
        workspace.reset(last)
        _launch(call, launch, pointers, tape := Tape(functions))
        head = struct.pack(f"<{len(sizes) + 1}QI", *sizes, workspace.size, len(tape.launches))
        tapes.append(np.frombuffer(head + b"".join(tape.launches), np.uint32))

    (high,) = np.nonzero(tapes[1] != tapes[0])
    steps, rest = np.divmod((tapes[1] - tapes[0])[high], APART >> 32)
    if rest.any() or (steps > len(sizes) + 1).any():
        raise NotImplementedError("cutegemm cannot export host code that computes with addresses")
    words = tapes[0].copy()
    words[high] -= APART >> 32
    addresses = np.stack((high - 1, steps - 1), 1).astype(np.uint32)
    return Span(size, size, words, np.zeros_like(words), addresses, workspace.size)


def join(calls: Iterable[Span]) -> Iterator[Span]:
    """Join the records of rising sizes wherever one tape and its slopes give them exactly."""
    span = None
    for call in calls:
        joined = span and _extended(span, call)
        if span and not joined:
            yield span
        span = joined or call
    if span:
        yield span


def _extended(span: Span, call: Span) -> Span | None:
    alike = len(span.tape) == len(call.tape) and np.array_equal(span.addresses, call.addresses)
    if call.first != span.last + 1 or not alike:
        return None
    slopes = call.tape - span.tape if span.first == span.last else span.slopes
    if (span.tape + np.uint32(call.first - span.first) * slopes != call.tape).any():
        return None
    most = max(span.workspace_bytes, call.workspace_bytes)
    return span._replace(last=call.last, slopes=slopes, workspace_bytes=most)


CallOfSize = Callable[[int], Operator]  # on meta tensors
