"""Device and host time of a call. docs/benchmarks.md gives the reasons for the method."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

Call = Callable[[], object]

COLD_BYTES = 160_000_000  # three times an H100's L2
MAX_COPIES = 256  # bounds the graphs of tiny problems, whose operands then stay in L2
GRAPH_SECONDS = 2e-3
BRIEF_GRAPH_SECONDS = 5e-4


@dataclass(frozen=True)
class Timing:
    """Seconds a call: the median of the rounds, and their interquartile range over it."""

    seconds: float
    spread: float


def cold_copies(operand_bytes: int) -> int:
    """How many copies of the operands a walk needs so that none is still in L2 at its next use."""
    return min(MAX_COPIES, math.ceil(COLD_BYTES / max(operand_bytes, 1)))


class _Graph:
    """A CUDA graph that walks through `calls` for at least so many seconds."""

    def __init__(self, calls: Sequence[Call], seconds: float = GRAPH_SECONDS) -> None:
        self._capture(calls)
        walks = math.ceil(seconds / (self.replay() * len(calls)))
        if walks > 1:
            self._capture(list(calls) * walks)

    def _capture(self, calls: Sequence[Call]) -> None:
        # torch.cuda.graph() would also empty the allocator's cache, at a cost of milliseconds.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        self._graph, self._length = torch.cuda.CUDAGraph(), len(calls)
        with torch.cuda.stream(stream):
            calls[0]()  # compilation and a library's per-stream workspace cannot be captured
            stream.synchronize()
            self._graph.capture_begin()
            try:
                for call in calls:
                    call()
            finally:
                self._graph.capture_end()
        self._graph.replay()  # the first replay uploads the graph

    def replay(self) -> float:
        return self.launch()()

    def launch(self) -> Callable[[], float]:
        """Queue a replay. Returns a function that waits for it, and gives the seconds a call."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._graph.replay()
        end.record()

        def seconds() -> float:
            end.synchronize()
            return start.elapsed_time(end) * 1e-3 / self._length

        return seconds


def time_on_device(contenders: Mapping[str, Sequence[Call]], rounds: int = 15) -> dict[str, Timing]:
    """Time the contenders in shuffled rounds. Each is one call for each copy of the operands."""
    graphs = {name: _Graph(calls) for name, calls in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    order, shuffler = list(graphs), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            samples[name].append(graphs[name].replay())
    return {name: summarise_rounds(seconds) for name, seconds in samples.items()}


def compare_on_device(contenders: Sequence[Sequence[Call]], rounds: int) -> list[float]:
    """Seconds a call, for telling many close contenders apart.

    At the power limit the clock swings by a tenth, more than they differ. So the rounds are brief
    and queued with no pause, and each is judged by itself.
    """
    graphs = [_Graph(calls, BRIEF_GRAPH_SECONDS) for calls in contenders]
    shuffler, indices = random.Random(0), range(len(graphs))
    queued = [
        {i: graphs[i].launch() for i in shuffler.sample(indices, len(indices))}
        for _ in range(rounds)
    ]
    return without_drift([[replays[i]() for i in indices] for replays in queued])


def without_drift(rounds: Sequence[Sequence[float]]) -> list[float]:
    """Each contender's median time, once every round is scaled to the median round's pace."""
    paces = [statistics.geometric_mean(times) for times in rounds]
    usual = statistics.median(paces)
    return [
        usual * statistics.median(time / pace for time, pace in zip(times, paces, strict=True))
        for times in zip(*rounds, strict=True)
    ]


def time_on_host(call: Call, rounds: int = 15, calls: int = 100) -> Timing:
    """Time what a call costs the CPU. A round is too short to fill the launch queue and block."""
    call()
    samples = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        samples.append((time.perf_counter() - start) / calls)
    torch.cuda.synchronize()
    return summarise_rounds(samples)


def summarise_rounds(samples: Sequence[float]) -> Timing:
    median = statistics.median(samples)
    low, _, high = statistics.quantiles(samples) if len(samples) > 1 else (median,) * 3
    return Timing(median, (high - low) / median)
