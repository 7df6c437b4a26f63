"""Check and time the contenders on one case of attention."""

import functools

import torch
from torch import Tensor

from cutegemm.bench.attention.contenders import list_ways
from cutegemm.bench.attention.results import Row
from cutegemm.bench.attention.suites import Case, Operands, make_operands
from cutegemm.bench.contest import check, with_times
from cutegemm.bench.timer import cold_copies
from cutegemm.kernels.attention.arguments import MAX_LENGTH
from cutegemm.ops.attention import Attention
from cutegemm.ops.attention_reference import attend, attend_backward


def measure(case: Case, rounds: int, device: str = "cuda") -> Row:
    """With rounds=0, only check."""
    generator = torch.Generator(device).manual_seed(0)
    count = cold_copies(case.bytes // (3 if case.trains else 1)) if rounds else 1
    copies = [make_operands(case, device, generator) for _ in range(count)]
    ways, exact = list_ways(case), _exact(case, copies[0])
    sample = functools.partial(_sample, case)
    outcomes = {name: check(name, way(copies[0]), exact, sample) for name, way in ways.items()}
    return Row(case, with_times(outcomes, ways, copies, rounds) if rounds else outcomes)


def as_call(case: Case, q: Tensor, k: Tensor, v: Tensor) -> Attention:
    right = 0 if case.causal else MAX_LENGTH
    return Attention(q, k, v, None, None, None, None, None, 0.0, 0.0, MAX_LENGTH, right, False)


def _sample(case: Case, x: Tensor) -> Tensor:
    """Take the last sequence's last head of keys, or the heads of q that share it."""
    return x[-1:, -(x.shape[1] // case.kv_heads) :].double()


def _exact(case: Case, operands: Operands) -> list[Tensor]:
    call = as_call(case, *(_sample(case, x) for x in operands[:3]))
    if operands.grad is None:
        return attend(call)[:1]
    return [attend(call)[0], *attend_backward(call, _sample(case, operands.grad), None)]
