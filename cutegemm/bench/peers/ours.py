"""cutegemm has one way: the default call."""

import cutegemm
from cutegemm.bench.case import Case
from cutegemm.bench.operands import Way


def ways(case: Case) -> dict[str, Way]:
    gemm, activation = cutegemm.gemm, case.activation
    if not (case.bias or case.residual or activation):
        return {"gemm": lambda o: gemm(o.a, o.b)}
    return {"gemm": lambda o: gemm(o.a, o.b, bias=o.bias, c=o.c, activation=activation)}
