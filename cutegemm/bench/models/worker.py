"""An object in a process of its own, whose failures come back as values."""

import contextlib
import multiprocessing
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

PATIENCE_SECONDS = 1800.0


@dataclass(frozen=True)
class Failure:
    reason: str


class Worker:
    """Calls the methods of `make()` in order. `ask` does not wait, so workers run side by side."""

    def __init__(self, make: Callable[[], object]) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(make, theirs))
        self._process.start()
        theirs.close()
        self._lost: Failure | None = None

    def ask(self, method: str, *arguments: Any) -> None:
        try:
            self._pipe.send((method, arguments))
        except OSError:
            pass  # the process is gone, which `answer` reports

    def answer(self) -> Any:
        """What the oldest unanswered call returned, or a Failure."""
        if self._lost:
            return self._lost
        try:
            if self._pipe.poll(PATIENCE_SECONDS):
                return self._pipe.recv()
            self._lost = Failure(f"no answer in {PATIENCE_SECONDS:.0f} s")
        except (EOFError, OSError):
            self._process.join(5)
            self._lost = Failure(f"its process ended with status {self._process.exitcode}")
        self.close()
        return self._lost

    def call(self, method: str, *arguments: Any) -> Any:
        self.ask(method, *arguments)
        return self.answer()

    def close(self) -> None:
        self._pipe.close()
        self._process.join(1)  # enough for an idle worker to release its semaphores
        self._process.kill()
        self._process.join()


def _serve(make: Callable[[], object], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's, which ends its workers
    sys.stdout = sys.stderr  # standard output is for the tables
    served = None
    while True:
        try:
            method, arguments = pipe.recv()
        except (EOFError, OSError):
            return
        try:
            served = served or make()
            answer = getattr(served, method)(*arguments)
        except Exception as error:
            traceback.print_exc()
            lines = [line for line in str(error).splitlines() if line.strip()]
            answer = Failure(f"{type(error).__name__}: {' '.join(lines[:2])}"[:160])
        with contextlib.suppress(BrokenPipeError):
            pipe.send(answer)
