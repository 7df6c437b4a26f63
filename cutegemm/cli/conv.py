"""Check and time convolutions beside cuDNN's.

With no Hopper GPU, show the plan of each case's forward pass instead.
"""

from typing import Any

from cutegemm.bench import conv
from cutegemm.bench.peers import OURS
from cutegemm.cli.suites import Benchmark
from cutegemm.ops.conv import Conv
from cutegemm.ops.windows import parse_window
from cutegemm.runtime.local import local_device


def _plan(case: conv.Case) -> str:
    x, weight, bias = conv.make_operands(case, "meta")
    window: Any = parse_window(weight.shape[2:], case.stride, case.padding, 1).fields
    call = Conv(x, weight, *window)
    if not case.gradients:
        call.bias, call.activation = bias, "relu"
    copies = any(source.stack for source in call.sources().values())
    return f"{'a copy, then ' * copies}{call.plan(local_device())}"


BENCHMARK = Benchmark(conv.SUITES, conv.REPORTS, conv.measure, _plan, ours=(OURS,))
add_arguments, run = BENCHMARK.add_arguments, BENCHMARK.run
