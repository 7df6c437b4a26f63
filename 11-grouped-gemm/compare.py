"""Time the port's tile heights beside torch._grouped_mm and a loop of GEMMs. It needs a Hopper."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import argparse
import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from cutedsl_grouped_gemm import KERNEL

from cutegemm.bench.timer import Call, time_on_device, time_on_host
from cutegemm.gpu import missing_gpu
from cutegemm.lab.operands import Launch, Operands, check, make_operands
from cutegemm.lab.timing import GROUPED_PEER, grouped_peer

FEW, MANY, DECODING, AWKWARD, *_ = KERNEL.note.cases
EQUAL = replace(MANY, offs=tuple(range(256, MANY.m + 1, 256)))  # no padding at any height
TILE = lab.Case(128, 256, 256, torch.bfloat16, offs=(128,))
CASES = {
    "few": FEW,
    "many": MANY,
    "equal": EQUAL,
    "decoding": DECODING,
    "awkward": AWKWARD,
    "one tile": TILE,
    "long walk": replace(TILE, offs=(0,) * 255 + TILE.offs),
}
VARIANTS: dict[str, dict[str, int]] = {
    "no flags": {},
    "--pingpong 1": {"pingpong": True},
    "--pingpong 1 --cluster 2": {"pingpong": True, "cluster": 2},
    "--cluster 2": {"cluster": 2},
}


def loop(x: Operands, ends: list[int]) -> None:
    """One cuBLAS call for each group that has rows."""
    for b, (start, end) in zip(x.b, pairwise([0, *ends]), strict=True):
        if end > start:
            torch.mm(x.a[start:end], b.T, out=x.out[start:end])


def loop_as_a_model_runs_it(x: Operands) -> None:
    assert x.offs is not None
    loop(x, x.offs.tolist())
    torch.cuda.synchronize()  # as the next layer's tolist() would


def measure(case: lab.Case, x: Operands, launches: dict[str, Launch]) -> dict[str, float]:
    """Each way's time in seconds, once it has been found right."""
    launches = {"a loop, sizes known": partial(loop, ends=list(case.offs)), **launches}
    for name, launch in launches.items():
        if not (verdict := check(launch, case, x)).passed:
            sys.exit(f"error: {name} is wrong, so nothing is timed. {verdict.remark}")
    walk = x.cold_walk()
    contenders: dict[str, list[Call]] = {GROUPED_PEER: grouped_peer(case, walk)}
    contenders |= {name: [partial(launch, y) for y in walk] for name, launch in launches.items()}
    timings = time_on_device(contenders)
    # This one cannot be captured in a graph, so the host's clock times it.
    timings["a loop, sizes read back"] = time_on_host(partial(loop_as_a_model_runs_it, x), calls=5)
    return {name: timing.seconds for name, timing in timings.items()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if reason := missing_gpu():
        sys.exit(f"error: there is nothing to time on: {reason}.")
    launches = {name: KERNEL.load(KERNEL.note.spec(FEW, flags)) for name, flags in VARIANTS.items()}
    columns = [measure(case, make_operands(case), launches) for case in CASES.values()]
    print(f"Microseconds on {torch.cuda.get_device_name()}, with torch {torch.__version__}")
    print(" " * 24, *(f"{name:>9}" for name in CASES))
    for way in columns[0]:
        print(f"{way:24}", *(f"{1e6 * column[way]:9.1f}" for column in columns))


if __name__ == "__main__":
    main()
