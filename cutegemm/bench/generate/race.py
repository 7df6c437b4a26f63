"""The contenders compile side by side, each in its own process, and are then timed in turns."""

import contextlib
import functools
import random
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cutegemm.bench.generate.results import Outcome
from cutegemm.bench.generate.workload import INDUCTOR, OURS, Workload
from cutegemm.bench.models.worker import Failure, Worker
from cutegemm.bench.timer import summarise_rounds

# Rounding makes two passes through 32 layers differ by percents. Unrelated logits differ by 141%.
MOST_ERROR = 0.2


def race(workload: Workload, rounds: int) -> dict[str, Outcome]:
    outcomes = {name: Outcome() for name in (INDUCTOR, *OURS)}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        workers = {x: Worker(functools.partial(_contender, workload, x, folder)) for x in outcomes}
        for worker in workers.values():
            stack.callback(worker.close)

        def ask(method: str, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
            """Ask at once. The answers are read later, and a failure is recorded in its place."""
            running = [name for name in names if not outcomes[name].failure]
            for name in running:
                workers[name].ask(method)
            return filter(None, map(answer, running))

        def answer(name: str) -> tuple[str, Any] | None:
            if not isinstance(found := workers[name].answer(), Failure):
                return name, found
            outcomes[name].failure = found.reason
            return None

        def judge(first_calls: Iterator[tuple[str, Any]]) -> None:
            for name, (seconds, error) in first_calls:
                outcomes[name].first_seconds = seconds
                if error <= MOST_ERROR:
                    outcomes[name].error = error
                else:
                    outcomes[name].failure = f"its logits are {error:.0%} from eager's"

        def vary_lengths(names: Iterable[str]) -> None:
            for name, stalls in ask("vary_lengths", names):
                outcomes[name].stalls = stalls

        peers_first = ask("first_call", [INDUCTOR])
        judge(ask("first_call", OURS))
        vary_lengths(OURS)  # while Inductor still compiles
        judge(peers_first)
        times: dict[str, list[float]] = {name: [] for name in outcomes}
        for turn in range(rounds):
            for name in random.Random(turn).sample(list(outcomes), len(outcomes)):
                times[name] += (seconds for _, seconds in ask("time", [name]))
        for name, peak in ask("peak_bytes", outcomes):
            timing, outcome = summarise_rounds(times[name]), outcomes[name]
            outcome.tokens_per_second = workload.new / timing.seconds
            outcome.spread, outcome.peak_bytes = timing.spread, peak
        vary_lengths([INDUCTOR])  # last, since it keeps the longest cache that it has had
    return outcomes


def _contender(workload: Workload, name: str, folder: Path) -> object:
    """Only the workers import transformers, which takes seconds."""
    from cutegemm.bench.generate.contender import Contender

    return Contender(workload, name, folder)
