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
    x, *rest = map(operands.trained.get, ("x", "weight", "bias", "residual"))
    call: Operator
    if case.operator == "rope":
        call = Rope(x, *operands.fixed.values())
    elif case.operator == "softmax":
        call = Softmax(x, -1)
    else:
        call = (AddNorm if case.residual else Norm)(
            x, *rest, EPS, case.operator == "layer_norm", None
        )
    return str(call.plan(local_device()))


BENCHMARK = Benchmark(SUITES, results, measure, _plan, ours=(OURS,))
add_arguments, run = BENCHMARK.add_arguments, BENCHMARK.run
