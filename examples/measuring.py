"""What the examples share: finding the GPU, timing a call and measuring an error."""

import sys
from collections.abc import Callable, Mapping

import torch

from cutegemm.bench.timer import time_on_device
from cutegemm.gpu import gpu_required, missing_gpu


def why_no_gpu() -> str | None:
    """None if there is a Hopper GPU. With CUTEGEMM_REQUIRE_GPU=1, a missing one ends the script."""
    reason = missing_gpu()
    if reason and gpu_required():
        sys.exit(f"CUTEGEMM_REQUIRE_GPU=1, but {reason}")
    return reason


def microseconds(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The GPU's time for each call, replayed from a CUDA graph, in interleaved rounds."""
    timings = time_on_device({name: [call] for name, call in calls.items()})
    return {name: timing.seconds * 1e6 for name, timing in timings.items()}


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return ((result.float() - exact).norm() / exact.norm()).item()
