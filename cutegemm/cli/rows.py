"""Check and time cutegemm's softmax, norms, rotary embedding and loss beside eager and Inductor.

With no Hopper GPU, show each case's plan instead.
"""

from cutegemm.bench.peers import OURS
from cutegemm.bench.rows import results
from cutegemm.bench.rows.contenders import EPS
from cutegemm.bench.rows.measure import measure
from cutegemm.bench.rows.suites import SUITES, Case, make_operands
from cutegemm.cli.suites import Benchmark
from cutegemm.ops.norms import AddNorm, Norm
from cutegemm.ops.operator import Operator
from cutegemm.ops.rope import Rope
from cutegemm.ops.softmax import Softmax
from cutegemm.runtime.local import local_device


def _plan(case: Case) -> str:
    if case.vocabulary:
        return f"three products of {case.flops / 3e12:.2f} TFLOP" + ", not timed" * (not case.timed)
    operands = make_operands(case, "meta")
    x, (weight, bias, residual) = (
        operands.trained["x"],
        map(operands.trained.get, ("weight", "bias", "residual")),
    )
    call: Operator = Softmax(x, -1)
    if case.operator == "rope":
        call = Rope(x, operands.fixed["cos"], operands.fixed["sin"])
    elif weight is not None:
        norm = AddNorm if case.residual else Norm
        call = norm(x, weight, bias, residual, EPS, bias is not None, None)
    return str(call.plan(local_device()))


BENCHMARK = Benchmark(SUITES, results.REPORTS, measure, _plan, ours=(OURS,))
add_arguments, run = BENCHMARK.add_arguments, BENCHMARK.run
