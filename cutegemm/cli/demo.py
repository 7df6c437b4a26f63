"""Run one fused GEMM, check it and time it beside cuBLAS.

With no Hopper GPU, compile its kernel for sm_90a and show what the compiler made of it.
"""

import argparse

from cutegemm.bench.case import Case
from cutegemm.bench.peers import CUBLAS, OURS, load_contender
from cutegemm.bench.results import Row
from cutegemm.bench.summary import speedup
from cutegemm.bench.tables import title
from cutegemm.cli.terminal import show

CASE = Case(8192, 4096, 1024, bias=True, residual=True, activation="gelu_tanh")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo takes none: `cutegemm bench --shape` runs any other case."""


def run(arguments: argparse.Namespace) -> int:
    import torch

    from cutegemm.gpu import missing_gpu

    show(
        f'cutegemm.gemm(a, b, bias=bias, c=residual, activation="{CASE.activation}")',
        f"= gelu(a @ b + bias + residual) in one kernel, with M={CASE.m}, N={CASE.n}, "
        f"K={CASE.k} in {CASE.dtype}\n",
    )
    if reason := missing_gpu():
        from cutegemm.cli.no_gpu import explain_instead

        explain_instead({"plan": [CASE]}, reason)
        return 0

    from cutegemm.bench.measure import measure

    show(f"Running on {torch.cuda.get_device_name()}. The first run compiles the kernel.\n")
    row = measure(CASE, {name: load_contender(name) for name in (OURS, CUBLAS)})
    show(*report(row))
    return int(any(outcome.failure for outcome in row.outcomes.values()))


def report(row: Row) -> list[str]:
    lines = []
    for name, outcome in row.outcomes.items():
        if outcome.seconds is None:
            lines.append(f"  {title(name):<9} Failed: {outcome.failure}")
            continue
        rate = row.case.flops / outcome.seconds / 1e12
        lines.append(
            f"  {title(name):<9} {outcome.seconds * 1e6:7.1f} µs {rate:5.0f} TFLOP/s   "
            f"relative error against float64 {outcome.error:.2e}"
        )
    if ratio := speedup(row, CUBLAS):
        lines.append(
            f"\nCorrect, and {ratio:.2f}x the speed of cuBLAS with torch's kernels for the rest."
        )
    return lines
