"""A step as a CUDA graph: its results, its memory, its time and its kernels."""

import math
from contextlib import AbstractContextManager

import torch
from torch.profiler import ProfilerActivity, profile

from cutegemm.bench.models.kernels import Launch
from cutegemm.bench.models.networks import Step

TURN_STEPS = 8  # a single step would sample the swings of the clock under a heavy load


class Replay:
    device = "cuda"

    def __init__(self, step: Step) -> None:
        self._step = step  # it owns the inputs that the graph reads
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # compiles, and makes the optimizer's state
            torch.cuda.reset_peak_memory_stats()
            step()
        self.peak_bytes: int | None = torch.cuda.max_memory_allocated()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            self.results = step()
        for result in self.results.values():
            result.fill_(math.nan)  # the memory may still hold what an earlier step computed
        self._graph.replay()
        torch.cuda.synchronize()

    def time(self) -> float:
        """Seconds a step, over one turn."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()  # takes the GPU over from another process, and hides the next launch
        start.record()
        for _ in range(TURN_STEPS):
            self._graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e-3 / TURN_STEPS

    def trace(self, steps: int, turn: AbstractContextManager[object]) -> list[Launch]:
        """The kernels of `steps` replays, which are made during `turn`."""
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler, turn:
            for _ in range(steps):
                self._graph.replay()
            torch.cuda.synchronize()
        return [
            Launch(event.name, event.time_range.start * 1e-6, event.time_range.end * 1e-6)
            for event in profiler.events()
            if event.device_type == torch.autograd.DeviceType.CUDA
        ]
