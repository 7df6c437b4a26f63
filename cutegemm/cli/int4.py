"""Check and time products of int4 weights beside cuBLAS in bfloat16 and torch's own 4-bit kernel.

With no Hopper GPU, show each case's plan instead.
"""

import torch

from cutegemm.bench import int4
from cutegemm.bench.peers import OURS
from cutegemm.cli.suites import Benchmark
from cutegemm.ops.packed_linear import PackedLinear
from cutegemm.runtime.local import local_device


def _plan(case: int4.Case) -> str:
    x = torch.empty(case.m, case.k, dtype=torch.bfloat16, device="meta")
    packed = x.new_empty(int4.PACKING.shape(case.n, case.k), dtype=torch.uint8)
    plan = PackedLinear(x, packed, str(int4.PACKING), case.n).plan(local_device())
    return str(plan) if plan.problem.packing else f"unpacked first, then {plan}"


BENCHMARK = Benchmark(int4.SUITES, int4.REPORTS, int4.measure, _plan, ours=(OURS,))
add_arguments, run = BENCHMARK.add_arguments, BENCHMARK.run
