"""How long the first call of a process takes: with an empty cache, and from the disk cache."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time

import torch

from cutegemm.bench.case import Case
from cutegemm.bench.operands import make_operands
from cutegemm.bench.peers import OURS, load_contender
from cutegemm.bench.results import FirstCall


def measure_first_call(case: Case) -> FirstCall:
    """Two fresh processes, one after the other, share a new cache folder."""
    with tempfile.TemporaryDirectory(prefix="cutegemm-first-call-") as cache:
        return FirstCall(case, _in_new_process(case, cache), _in_new_process(case, cache))


def _in_new_process(case: Case, cache: str) -> float:
    child = subprocess.run(
        [sys.executable, "-m", __name__, json.dumps(dataclasses.asdict(case))],
        env={**os.environ, "CUTEGEMM_CACHE_DIR": cache},
        capture_output=True,
        text=True,
    )
    if child.returncode:
        raise RuntimeError(f"The first call on {case} failed:\n{child.stderr.strip()}")
    return float(child.stdout.split()[-1])


def _time_first_call(case: Case) -> float:
    operands = make_operands(case, "cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()  # before `gemm` is looked up, so that a lazy import counts
    (way,) = load_contender(OURS)(case).values()
    way(operands)
    torch.cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(_time_first_call(Case(**json.loads(sys.argv[1]))))
