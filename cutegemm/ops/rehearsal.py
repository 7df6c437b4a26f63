"""Collects the operators' calls on meta and fake tensors, which compute nothing."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from cutegemm.ops.operator import Operator

_calls: ContextVar[list[Operator] | None] = ContextVar("calls", default=None)


@contextlib.contextmanager
def rehearse() -> Iterator[list[Operator]]:
    """Yield a list that gets each such call of this thread's."""
    calls: list[Operator] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


def is_on() -> bool:
    return _calls.get() is not None


def note(call: Operator) -> None:
    if (calls := _calls.get()) is not None:
        calls.append(call)
