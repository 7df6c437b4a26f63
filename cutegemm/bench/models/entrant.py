"""One contender's copy of a model. It lives in a worker, and leaves its results in files."""

import functools
import gc
import time
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from cutegemm.bench.models.accuracy import imitate_fp8
from cutegemm.bench.models.compilers import compiler
from cutegemm.bench.models.imitation import imitate_fp8_training
from cutegemm.bench.models.kernels import Launch
from cutegemm.bench.models.networks import NETWORKS, Network
from cutegemm.bench.models.replay import Replay
from cutegemm.bench.models.workloads import EAGER, FLOAT32, IN_FP8, Case, Workload

IMITATED_FP8 = "imitated-fp8"


def results_file(folder: Path, contender: str, case: Case) -> Path:
    return folder / f"{contender}-{case.batch}-{case.tokens}-{case.cached}.pt"


class Entrant:
    replay_class = Replay

    def __init__(self, workload: Workload, contender: str, folder: Path) -> None:
        self._workload, self._contender, self._folder = workload, contender, folder
        self._replays: dict[Case, Replay] = {}

    def compute_references(self) -> None:
        """Store every case's results in float32 and, where FP8 competes, with its rounding."""
        self._store_reference(FLOAT32, torch.float32)
        if any(name in IN_FP8 for name in self._workload.contenders):
            self._store_reference(IMITATED_FP8, torch.bfloat16)

    def prepare(self, case: Case) -> tuple[float, int | None]:
        """Capture a step and store its results. Return the seconds taken and the peak memory."""
        step, start = self._network.step(case), time.perf_counter()
        replay = self._replays[case] = self.replay_class(step)
        seconds = time.perf_counter() - start
        self._store(self._contender, case, replay.results)
        # With several cases, the peak would count the inputs and graphs of the earlier ones.
        return seconds, replay.peak_bytes if len(self._workload.cases) == 1 else None

    def time(self, case: Case) -> float:
        return self._replays[case].time()

    def trace(self, case: Case, steps: int) -> list[Launch]:
        return self._replays[case].trace(steps, turn=FileLock(self._folder / "gpu.lock"))

    @functools.cached_property
    def _network(self) -> Network:
        return self._build(self._contender, torch.bfloat16)

    def _build(self, contender: str, dtype: torch.dtype) -> Network:
        gc.collect()  # an earlier network and its forward function refer to each other
        torch.cuda.empty_cache()
        workload, device = self._workload, self.replay_class.device
        return NETWORKS[workload.family](workload.config, compiler(contender), dtype, device)

    def _store_reference(self, name: str, dtype: torch.dtype) -> None:
        network = self._build(EAGER, dtype)
        if network.trains:  # float32 activations would take more memory than any contender's
            network.model.gradient_checkpointing_enable()
        if name == IMITATED_FP8:
            (imitate_fp8_training if network.trains else imitate_fp8)(network.model)
        for case in self._workload.cases:
            self._store(name, case, network.step(case)())

    def _store(self, contender: str, case: Case, results: dict[str, Tensor]) -> None:
        on_host = {name: result.cpu() for name, result in results.items()}
        torch.save(on_host, results_file(self._folder, contender, case))
