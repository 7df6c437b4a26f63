"""cuBLAS through eager torch, with an epilogue written in each way that could be the fastest."""

import torch

from cutegemm.bench.case import Case
from cutegemm.bench.operands import Operands, Way
from cutegemm.bench.reference import TORCH_ACTIVATIONS


def eager(operands: Operands, activation: str | None) -> torch.Tensor:
    """The case as a model would write it. addmm is what F.linear calls, and fuses the bias."""
    a, b, bias, c = operands
    total = torch.matmul(a, b) if bias is None else torch.addmm(bias, a, b)
    return TORCH_ACTIVATIONS[activation](total if c is None else total + c)


def ways(case: Case) -> dict[str, Way]:
    if not (case.bias or case.residual or case.activation):
        return {"matmul": lambda o: torch.matmul(o.a, o.b)}
    activate = TORCH_ACTIVATIONS[case.activation]
    found: dict[str, Way] = {"eager": lambda o: eager(o, case.activation)}

    def add_to_residual(o: Operands) -> torch.Tensor:
        assert o.c is not None
        if o.bias is None:
            return activate(torch.addmm(o.c, o.a, o.b))
        return activate((o.c + o.bias).addmm_(o.a, o.b))

    def fused_activation(o: Operands) -> torch.Tensor:
        assert o.bias is not None
        return torch._addmm_activation(o.bias, o.a, o.b, use_gelu=case.activation != "relu")

    if case.residual:
        found["addmm"] = add_to_residual
    elif case.bias and case.activation in ("relu", "gelu_tanh"):  # cuBLASLt's GELU is the tanh one
        found["_addmm_activation"] = fused_activation
    return found
