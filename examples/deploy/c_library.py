"""Export a fused GEMM, and compare a C program's calls of it with Python's: bits, then time.

With no Hopper GPU the library and the program are still built.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import cutegemm
from cutegemm import cli
from cutegemm.gpu import gpu_required, missing_gpu
from cutegemm.lab.nvcc import find_nvcc

N, K = 1024, 8192
OPERATOR = f"fused: linear n={N} k={K} bias residual activation=gelu"
TIMED_ROWS = (1, 16, 128, 512, 1000, 4096)
CALLS, ROUNDS = 20, 15  # in a graph, as in c_library.c; and turns that each side takes


def build(folder: Path, rows: int) -> None:
    if status := cli.main(["export", str(folder / "layer"), "--op", OPERATOR, f"--rows=1:{rows}"]):
        sys.exit(status)
    source, options = Path(__file__).resolve().with_suffix(".c"), [f"-DN={N}", f"-DK={K}", "-O3"]
    linked = ["-I.", "-L.", "-llayer", "-Xlinker=-rpath=."]
    subprocess.run(
        [find_nvcc(), source, *options, *linked, "-o", "program"], cwd=folder, check=True
    )


def gpu_time(call: Callable[[], object]) -> float:
    graph, (start, end) = torch.cuda.CUDAGraph(), (torch.cuda.Event(True) for _ in range(2))
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            call()
    for replay in range(3):
        if replay == 2:
            start.record()
        graph.replay()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / CALLS


def compare(folder: Path, most: int) -> None:
    torch.manual_seed(0)
    shapes = {"x": (most, K), "weight": (N, K), "bias": (N,), "residual": (most, N)}
    x, weight, bias, residual = (torch.randn(s, device="cuda").bfloat16() for s in shapes.values())
    weight /= K**0.5
    for name, tensor in zip(shapes, (x, weight, bias, residual), strict=True):
        tensor.view(torch.int16).cpu().numpy().tofile(folder / f"{name}.bin")

    def call(rows: int) -> torch.Tensor:
        return cutegemm.linear(x[:rows], weight, bias, residual=residual[:rows], activation="gelu")

    pipe = subprocess.PIPE
    with subprocess.Popen(["./program"], cwd=folder, stdin=pipe, stdout=pipe, text=True) as program:

        def ask(what: str, rows: int) -> str:
            assert program.stdin and program.stdout
            print(what, rows, file=program.stdin, flush=True)
            return program.stdout.readline()

        sizes, odd = range(1, most + 1), 2 * torch.arange(most * N // 4, device="cuda") + 1
        sums = [int(ask("sum", m)) for m in sizes]
        words = (call(m).view(torch.int64).flatten() for m in sizes)
        theirs = torch.stack([(each * odd[: len(each)]).sum() for each in words]).tolist()
        if wrong := [m for m, a, b in zip(sizes, sums, theirs, strict=True) if a != b]:
            sys.exit(f"The bits differ for {len(wrong)} numbers of rows, the first {wrong[:9]}")
        print(f"The same bits as in Python, for every M from 1 to {most}.")

        print(f"Medians in µs, on an {torch.cuda.get_device_name()}:")
        print(f"{'M':>6}{'GPU, C':>10}{'GPU, Python':>13}{'ratio':>8}{'host, C':>10}")
        for m in (rows for rows in TIMED_ROWS if rows <= most):
            rounds = [
                (float(ask("gpu", m)), gpu_time(lambda m=m: call(m)), float(ask("host", m)))  # type: ignore[misc]
                for _ in range(ROUNDS)
            ]
            in_c, in_python, host = map(statistics.median, zip(*rounds, strict=True))
            print(f"{m:6}{in_c:10.2f}{in_python:13.2f}{in_c / in_python:8.3f}{host:10.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4096, help="the most (default: 4096)")
    rows = parser.parse_args().rows
    if (reason := missing_gpu()) and gpu_required():
        sys.exit(f"CUTEGEMM_REQUIRE_GPU=1, but {reason}")
    with tempfile.TemporaryDirectory() as scratch:
        build(Path(scratch), rows)
        if reason:
            return print(f"Not run, checked or timed: {reason}.")
        compare(Path(scratch), rows)


if __name__ == "__main__":
    main()
