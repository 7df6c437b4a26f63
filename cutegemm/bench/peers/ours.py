"""cutegemm has one way: the default call."""

import torch

import cutegemm
from cutegemm.bench.case import Case
from cutegemm.bench.operands import TORCH_DTYPES, Operands
from cutegemm.bench.ways import Repacking, Way


def ways(case: Case) -> dict[str, Way]:
    activation, fast_accum = case.activation, case.fast_accum

    def gemm(o: Operands) -> torch.Tensor:
        return cutegemm.gemm(o.a, o.b, bias=o.bias, c=o.c, activation=activation)

    def gated_linear(o: Operands) -> torch.Tensor:
        assert o.up is not None and activation is not None
        return cutegemm.gated_linear(o.a, o.b, o.up, activation=activation)

    def scaled_gemm(o: Operands) -> torch.Tensor:
        assert o.scale_a is not None and o.scale_b is not None
        return cutegemm.scaled_gemm(
            o.a,
            o.b,
            o.scale_a,
            o.scale_b,
            bias=o.bias,
            c=o.c,
            activation=activation,
            fast_accum=fast_accum,
        )

    def grouped_gemm(o: Operands) -> torch.Tensor:
        return cutegemm.grouped_gemm(
            o.a, o.b, o.offs, scale_a=o.scale_a, scale_b=o.scale_b, fast_accum=fast_accum
        )

    if recipe := case.quantize:
        dtype = TORCH_DTYPES[case.dtype]
        return {"quantize": lambda o: cutegemm.quantize(o.a, dtype, recipe)}
    if case.gated:
        return {"gated_linear": Repacking(_as_layers_hold_them, gated_linear)}
    way = grouped_gemm if case.groups else scaled_gemm if case.narrow else gemm
    return {way.__name__: way}


def unscaled_sums(operands: Operands) -> torch.Tensor:
    """The 8-bit product with nothing done to it but a conversion to float32."""
    assert operands.scale_a is not None and operands.scale_b is not None
    ones = torch.ones_like(operands.scale_a), torch.ones_like(operands.scale_b)
    return cutegemm.scaled_gemm(operands.a, operands.b, *ones, out_dtype=torch.float32)


def _as_layers_hold_them(o: Operands) -> Operands:
    """Views of the same memory, as (N, K)."""
    assert o.up is not None
    return o._replace(b=o.b.T, up=o.up.T)
