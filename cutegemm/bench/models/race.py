"""Check, time and profile one model. Each contender has a process, and they take turns.

Apart, they compile at once, none inherits another's memory or compiler state, and one that
crashes or poisons its CUDA context takes nobody's results with it.
"""

import functools
import math
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from cutegemm.bench.models.accuracy import objection, relative_errors
from cutegemm.bench.models.entrant import IMITATED_FP8, Entrant, results_file
from cutegemm.bench.models.kernels import tally
from cutegemm.bench.models.results import Outcome, Row
from cutegemm.bench.models.worker import Failure, Worker
from cutegemm.bench.models.workloads import EAGER, FLOAT32, IN_FP8, Case, Workload
from cutegemm.bench.timer import summarise_rounds

PROFILED_STEPS = 5


class Race:
    """Within `with`, call `check`, `time` and `profile` in that order. They fill `rows` in."""

    def __init__(self, workload: Workload, entrant: type[Entrant] = Entrant) -> None:
        self._workload, self._entrant = workload, entrant
        self._outcomes = {
            case: {name: Outcome() for name in workload.contenders} for case in workload.cases
        }
        self.rows = [Row(case.name, outcomes) for case, outcomes in self._outcomes.items()]

    def __enter__(self) -> "Race":
        self._scratch = tempfile.TemporaryDirectory(prefix="cutegemm-models-")
        self._folder = Path(self._scratch.name)
        self._workers = {
            name: Worker(functools.partial(self._entrant, self._workload, name, self._folder))
            for name in self._workload.contenders
        }
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers.values():
            worker.close()
        self._scratch.cleanup()

    def check(self) -> None:
        """Compile and capture every case, and compare what a replay computes with float32."""
        self._workers[EAGER].ask("compute_references")  # eager has nothing to compile meanwhile
        for case in self._outcomes:
            for worker in self._workers.values():
                worker.ask("prepare", case)
        references = self._workers[EAGER].answer()
        for case, outcomes in self._outcomes.items():
            for _, outcome, answer in self._answers(case):
                outcome.first_seconds, outcome.peak_bytes = answer
            if isinstance(references, Failure):
                unchecked: str | None = f"float32 failed ({references.reason})"
            else:
                unchecked = outcomes[EAGER].failure and "eager failed"
            for name, outcome in self._running(case).items():
                if unchecked:
                    outcome.failure = f"not checked, because {unchecked}"
                else:
                    self._judge(case, name, outcome)

    def time(self, rounds: int) -> None:
        shuffler = random.Random(0)
        for case in self._outcomes:
            samples: dict[str, list[float]] = {name: [] for name in self._running(case)}
            for _ in range(rounds):
                running = list(self._running(case).items())
                for name, outcome in shuffler.sample(running, len(running)):
                    answer = self._workers[name].call("time", case)
                    if isinstance(answer, Failure):
                        outcome.failure = answer.reason
                    else:
                        samples[name].append(answer)
            for name, outcome in self._running(case).items():
                timing = summarise_rounds(samples[name])
                outcome.seconds, outcome.spread = timing.seconds, timing.spread

    def profile(self) -> None:
        """This comes last, because a process that has been profiled launches more slowly."""
        for case in self._outcomes:
            for name in self._running(case):
                self._workers[name].ask("trace", case, PROFILED_STEPS)
            for _, outcome, launches in self._answers(case):
                outcome.kernels = tally(launches, PROFILED_STEPS) or None

    def _running(self, case: Case) -> dict[str, Outcome]:
        return {name: each for name, each in self._outcomes[case].items() if not each.failure}

    def _answers(self, case: Case) -> Iterator[tuple[str, Outcome, Any]]:
        """One answer from each contender that is still running. A failure is recorded instead."""
        for name, outcome in self._running(case).items():
            answer = self._workers[name].answer()
            if isinstance(answer, Failure):
                outcome.failure = answer.reason
            else:
                yield name, outcome, answer

    def _judge(self, case: Case, name: str, outcome: Outcome) -> None:
        errors = self._errors(case, name)
        if name in IN_FP8:
            yardstick = self._errors(case, IMITATED_FP8)
        else:
            yardstick = self._outcomes[case][EAGER].errors or errors  # eager is judged first
        outcome.failure = objection(errors, yardstick)
        if all(map(math.isfinite, (*errors.values(), *yardstick.values()))):
            outcome.errors, outcome.yardstick = errors, yardstick

    def _errors(self, case: Case, name: str) -> dict[str, float]:
        found, exact = (
            torch.load(results_file(self._folder, each, case), mmap=True)
            for each in (name, FLOAT32)
        )
        return relative_errors(found, exact)
