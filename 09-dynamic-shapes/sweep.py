"""Time the port's plans beside cuBLAS, over M and on other shapes. It needs a Hopper GPU."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import argparse
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import results
import torch
from cost_model import LARGEST, PLANS, Plan, Shape, choose
from cutedsl_dynamic_shapes import KERNEL

from cutegemm.bench import timer
from cutegemm.gpu import missing_gpu
from cutegemm.lab.operands import SEED, Launch, Operands, check, make_operands
from cutegemm.lab.timing import time_beside_cublas

ROWS = [1, 16, 64, 65, 128, 129, 192, 256, 257, 320, 384, 512, 513, 640, 768, 896, 1024, 1025]
ROWS += [1280, 1536, 2048, 2049, 3072, 4096]
# fmt: off
SHAPES = [(m, *results.WEIGHT) for m in ROWS] + [
    (16, 14336, 4096), (32, 1024, 4096), (64, 2048, 14336), (96, 6144, 6144),
    (128, 256, 64), (128, 8192, 1024), (201, 1000, 9000), (256, 256, 8192),
    (300, 3072, 8192), (512, 512, 16384), (700, 6144, 2048), (1000, 2000, 3000),
    (1024, 1024, 1024), (1500, 1024, 8192), (2048, 2048, 512), (2601, 3400, 1080),
]
# fmt: on
RAGGED = lab.Case(201, 1000, 1080, torch.bfloat16)
ROUNDS, GRAPH_SECONDS = 5, 4e-4  # less than the benchmark's, as there are hundreds of timings


def worth_timing(shape: Shape, plan: Plan) -> bool:
    too_tall = shape[0] <= 64 < plan.tile_m
    split_in_vain = plan.split > 1 and plan.waves(shape) > 3
    return plan in (LARGEST, choose(shape)) or not (too_tall or split_in_vain)


def load_and_check() -> dict[Plan, Launch]:
    """Each plan is compiled once, and then serves every shape."""
    launches, operands = {}, make_operands(RAGGED)
    for plan in PLANS:
        launches[plan] = KERNEL.load(KERNEL.note.spec(RAGGED, plan._asdict()))
        if not (verdict := check(launches[plan], RAGGED, operands)).passed:
            sys.exit(f"error: {plan} is wrong, so nothing is timed. {verdict.remark}")
    return launches


def measure(shape: Shape, launches: dict[Plan, Launch]) -> results.Row:
    m, n, k = shape
    a, b, out = (torch.randn(size, device="cuda").bfloat16() for size in ((m, k), (n, k), (m, n)))
    plans = [plan for plan in PLANS if worth_timing(shape, plan)]
    timings, cublas = time_beside_cublas(
        {str(plan): launches[plan] for plan in plans},
        replace(RAGGED, m=m, n=n, k=k),
        Operands(a, b * k**-0.5, None, None, out),
        ROUNDS,
    )
    times = {name: 1e6 * timing.seconds for name, timing in timings.items()}
    return results.Row(shape, times[cublas], {plan: times[str(plan)] for plan in plans})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, metavar="FILE", help="keep the times, for fit.py")
    output = parser.parse_args().output
    if output and output.exists():
        parser.error(f"{output} exists: delete it, or give another name")
    if reason := missing_gpu():
        sys.exit(f"error: there is nothing to time on: {reason}. fit.py reads the stored sweep.")

    print(f"Compiling (on first use) and checking {len(PLANS)} plans", flush=True)
    launches, rows = load_and_check(), []
    torch.manual_seed(SEED)
    timer.GRAPH_SECONDS = GRAPH_SECONDS
    print(f"{'M':>5} {'N':>5} {'K':>5} {'cuBLAS, µs':>11} {'chosen':>16} {'fastest':>16}")
    for shape in SHAPES:
        rows.append(row := measure(shape, launches))
        both = choose(shape), min(row.plans, key=row.plans.__getitem__)
        cells = [f"{plan!s:>10} {row.plans[plan]:5.1f}" for plan in both]
        print(*(f"{extent:5}" for extent in shape), f"{row.cublas:11.1f}", *cells, flush=True)
    if output:
        software = f"torch {torch.__version__}, CuTe DSL {version('nvidia-cutlass-dsl')}"
        try:
            results.write(
                results.Results(f"{torch.cuda.get_device_name()}, {software}", rows), output
            )
        except OSError as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
