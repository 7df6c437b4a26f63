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

from cutegemm.emulator.tensor_map import SIZE
from cutegemm.export.recorder import Function, Tape
from cutegemm.ops.attention_call import AttentionCall
from cutegemm.ops.operator import Operator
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
    """A launcher may ask torch for a temporary, but not have it write one."""

    def __init__(self, workspace: _Workspace) -> None:
        super().__init__()
        self._workspace = workspace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.data_ptr:
            raise NeedsTorch("the call first copies a tensor that TMA cannot address")
        x = func(*args, **(kwargs or {}))
        return self._workspace(x.shape, x.stride(), x.dtype) if func is Tensor.new_empty else x


def _extent(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> int:
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else (last + 1) * dtype.itemsize


def extents(call: Operator) -> list[int]:
    """List the bytes of a call's tensors, in the order of its pointers: inputs, then outputs."""
    inputs = [(x.shape, x.stride(), x.dtype) for _, x in call.tensors()]
    return [_extent(*layout) for layout in (*inputs, *call.outputs())]


class _Launcher:
    """A call's own launcher, on other kernels and on addresses that are only numbers."""

    def __init__(self, call: Any, device: Device, kernels: Sequence[Kernel]) -> None:
        self.call, self.workspace = call, _Workspace()
        given: dict[str, Any] = dict(zip(("kernel", "copier"), kernels, strict=False))
        given = {"kernels": kernels} if isinstance(call, AttentionCall) else given
        self.launch = call.launcher(call.plan(device), allocate=self.workspace, **given)

    def __call__(self, pointers: list[int], stream: Any) -> None:
        """The last pointer is the workspace."""
        arguments, left = self.call.arguments(), iter(pointers[:-1])
        values = [next(left) if isinstance(x, Tensor) else x for x in arguments]
        self.workspace.reset(pointers[-1])
        with _NoCopies(self.workspace):
            self.launch(arguments, [*values, *left], stream)


def check_launch(call: Operator, device: Device) -> None:
    """Raise `NeedsTorch` if that is so, and compile nothing."""
    kernels = [lambda *_: None] * len(call.kernels(device))
    _Launcher(call, device, kernels)([0] * (len(extents(call)) + 1), 0)


def record(
    size: int, call: Operator, device: Device, kernels: list[Kernel], functions: dict[Function, int]
) -> Span:
    """Launch twice, at other addresses. The words that change show where each pointer goes."""
    launch, sizes = _Launcher(call, device, kernels), extents(call)
    launch([APART] * (len(sizes) + 1), zeros := Tape(functions, b"\x00"))
    launch([APART * (i + 2) for i in range(len(sizes) + 1)], ones := Tape(functions, b"\xff"))
    edits, workspace = _edits(zeros, ones), launch.workspace
    head = struct.pack(
        f"<{len(sizes) + 1}Q2I", *sizes, workspace.size, len(edits), len(ones.launches)
    )
    tapes = [
        np.frombuffer(b"".join((head, edits.tobytes(), *x.launches)), np.uint32)
        for x in (zeros, ones)
    ]

    (high,) = np.nonzero(tapes[1] != tapes[0])
    steps, rest = np.divmod((tapes[1] - tapes[0])[high], APART >> 32)
    if rest.any() or (steps > len(sizes) + 1).any():
        raise NotImplementedError("cutegemm cannot export host code that computes with addresses")
    words = tapes[0].copy()
    words[high] -= APART >> 32
    addresses = np.stack((high - 1, steps - 1), 1).astype(np.uint32)
    return Span(size, size, words, np.zeros_like(words), addresses, workspace.size)


def _edits(zeros: Tape, ones: Tape) -> np.ndarray:
    """List what the host code does to the driver's tensor maps, as it does for im2col mode.

    A row has a map's number, one of its words, the bits that are kept and the bits that are set.
    """
    added, kept = (np.frombuffer(b"".join(x.maps), np.uint32) for x in (zeros, ones))
    if (added & ~kept).any():
        raise NotImplementedError(
            "cutegemm cannot export host code that computes with a tensor map"
        )
    (edited,) = np.nonzero(added | ~kept)
    return np.stack((*np.divmod(edited, SIZE // 4), kept[edited], added[edited]), 1).astype(
        np.uint32
    )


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
