"""Check and time cutegemm's attention beside cuDNN's and FlashAttention's.

With no Hopper GPU, show each case's plan instead.
"""

from cutegemm.bench.attention import results
from cutegemm.bench.attention.contenders import PAGED
from cutegemm.bench.attention.measure import as_call, measure
from cutegemm.bench.attention.suites import SUITES, Case, make_operands
from cutegemm.bench.peers import OURS
from cutegemm.cli.suites import Benchmark
from cutegemm.kernels.attention.planner import backward_passes, choose_plan
from cutegemm.runtime.local import local_device


def _plans(case: Case) -> str:
    problem = as_call(case, *make_operands(case, "meta")[:3]).problem()
    passes = ("forward", *backward_passes(problem.signature) * case.trains)
    return "; ".join(str(choose_plan(problem, name, local_device())) for name in passes)


BENCHMARK = Benchmark(SUITES, results.REPORTS, measure, _plans, ours=(OURS, PAGED))
add_arguments, run = BENCHMARK.add_arguments, BENCHMARK.run
