"""Whose kernels a step runs, and how much of its time each one takes."""

import collections
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cutegemm.bench.models.results import Kernel

KINDS = "our GEMMs", "cuBLAS", "Triton GEMMs", "attention", "the rest"
OUR_GEMM, CUBLAS, TRITON_GEMM, ATTENTION, OTHER = KINDS
NAME_LENGTH = 72

# The first match counts. Inductor names a kernel after every operator in and around it.
_PATTERNS = (
    (TRITON_GEMM, "^triton_tem_"),
    (ATTENTION, "^cutegemm_attention"),
    (OUR_GEMM, r"^cutegemm_\d|^kernel_cutlass_reduce_partials"),
    (OTHER, "^triton_|^cutegemm_|^kernel_cutlass_"),
    (CUBLAS, "fprop|convolve|implicit_gemm|GroupProblemShape"),  # cuDNN's, and torch's grouped one
    (ATTENTION, "flash|fmha|sdpa|cudnn"),
    (CUBLAS, "nvjet|cublas|xmma|gemm|gemv|cutlass::Kernel|splitKreduce"),
)


class Launch(NamedTuple):
    name: str
    start: float  # in seconds
    end: float


def kind_of(name: str) -> str:
    return next((kind for kind, pattern in _PATTERNS if re.search(pattern, name)), OTHER)


def own_times(launches: Sequence[Launch]) -> Iterator[tuple[str, float]]:
    """Each launch's seconds, in order. One that starts early is charged only from the end of the
    one before, for which it waits."""
    busy_until = 0.0
    for name, start, end in sorted(launches, key=lambda launch: launch.end):
        yield name, end - max(start, busy_until)
        busy_until = end


def tally(launches: Sequence[Launch], steps: int) -> list[Kernel]:
    """The kernels of one step, slowest first, each with its median time over the steps."""
    times = collections.defaultdict(list)
    for name, seconds in own_times(launches):
        short = re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", name)[:NAME_LENGTH]
        times[short, kind_of(name)].append(seconds)
    kernels = []
    for (name, kind), each in times.items():
        count = math.ceil(len(each) / steps)
        seconds = statistics.median(sum(each[i : i + count]) for i in range(0, len(each), count))
        by_launch = None
        if kind in (OUR_GEMM, CUBLAS, TRITON_GEMM) and len(each) == count * steps:  # none is lost
            by_launch = [round(statistics.median(each[i::count]), 9) for i in range(count)]
        kernels.append(Kernel(name, kind, count, round(seconds, 9), by_launch))
    return sorted(kernels, key=lambda kernel: -kernel.seconds)
