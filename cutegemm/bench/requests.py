"""A case as the library sees it, for planning a product without calling it."""

from cutegemm.bench.case import Case
from cutegemm.bench.operands import Operands
from cutegemm.calls import request
from cutegemm.calls.request import Request


def make_request(case: Case, operands: Operands) -> Request:
    if case.quantize:
        raise ValueError(f"{case} is no product, so it has no request")
    a, b, bias, c, up, scale_a, scale_b, offs = operands
    if case.plain:
        return Request(request.GEMM, a, b, bias, c, activation=case.activation)
    if up is not None:
        return Request(request.GATED, a, b.T, activation=case.activation, up=up.T)
    return Request(
        request.GROUPED if case.groups else request.SCALED,
        a,
        b,
        bias,
        c,
        activation=case.activation,
        scale_a=scale_a,
        scale_b=scale_b,
        offs=offs,
        fast_accum=case.fast_accum,
    )
