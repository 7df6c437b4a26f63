"""Check and time products in float32 beside cuBLAS, at full accuracy and with TF32.

With no Hopper GPU, show each case's plan instead.
"""

from cutegemm.bench import float32
from cutegemm.bench.peers import OURS
from cutegemm.cli.suites import Benchmark
from cutegemm.ops.gemm import Gemm
from cutegemm.runtime.local import local_device


def _plan(case: float32.Case) -> str:
    with float32.precision(case.tf32):
        plan = Gemm(*float32.make_operands(case, "meta")).plan(local_device())
    return f"{'copies, then ' * bool(plan.float_copy)}{plan}"


BENCHMARK = Benchmark(float32.SUITES, float32.REPORTS, float32.measure, _plan, ours=(OURS,))
add_arguments, run = BENCHMARK.add_arguments, BENCHMARK.run
