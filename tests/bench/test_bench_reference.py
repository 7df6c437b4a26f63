"""The check passes rounding and nothing else, and cuBLAS's ways all compute the case."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cutegemm.bench.case import ACTIVATIONS, DTYPES, Case
from cutegemm.bench.operands import make_operands
from cutegemm.bench.peers import cublas, inductor
from cutegemm.bench.reference import Reference, WrongResult, sample_rows


def prepare(case):
    operands = make_operands(case, "cpu", torch.Generator().manual_seed(0))
    return operands, Reference(case, operands)


def rounded_once(operands):
    return (operands.a.double() @ operands.b.double()).to(operands.a.dtype)


@given(st.integers(1, 20000))
def test_the_sample_meets_every_band_of_sixteen_rows(m):
    rows = sample_rows(m)
    assert {row // 16 for row in rows} == set(range((m + 15) // 16))
    assert (rows[0], rows[-1]) == (0, m - 1)
    assert len(rows) == m if m <= 256 else len(rows) <= m // 16 + 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_rounding_costs_a_fifth_of_epsilon(dtype):
    operands, reference = prepare(Case(300, 256, 64, dtype))
    error = reference.check(rounded_once(operands))
    assert error / torch.finfo(operands.a.dtype).eps == pytest.approx(0.21, abs=0.02)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda out: out[512:528, 8:16].zero_(), "worst element"),
        (lambda out: out[-1, -1].add_(1), "worst element"),
        (lambda out: out.mul_(1.03), "relative error"),
        (lambda out: out[777, 3].fill_(torch.nan), "NaN"),
    ],
    ids=["a fragment", "the last element", "a scale", "a NaN outside the sample"],
)
def test_a_spoiled_output_is_caught(spoil, words):
    operands, reference = prepare(Case(1000, 256, 64))
    output = rounded_once(operands)
    spoil(output)
    with pytest.raises(WrongResult, match=words):
        reference.check(output)


def test_one_missing_step_of_a_long_k_is_caught():
    operands, reference = prepare(Case(32, 32, 65536))
    with pytest.raises(WrongResult):
        reference.check(rounded_once(operands._replace(a=operands.a[:, 64:], b=operands.b[64:])))


@pytest.mark.parametrize("change", [torch.Tensor.float, torch.Tensor.t])
def test_another_type_or_shape_is_caught(change):
    operands, reference = prepare(Case(8, 16, 8))
    with pytest.raises(WrongResult, match="returned"):
        reference.check(change(rounded_once(operands)))


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_every_torch_way_computes_the_case_and_spares_its_operands(bias, residual, activation):
    case = Case(40, 24, 56, bias=bias, residual=residual, activation=activation)
    operands, reference = prepare(case)
    for way in cublas.ways(case).values():
        assert reference.check(way(operands)) < 2**-7
    for now, before in zip(operands, prepare(case)[0], strict=True):
        assert now is None or torch.equal(now, before)


def test_torch_gets_its_fused_forms():
    assert "_addmm_activation" in cublas.ways(Case(8, 8, 8, bias=True, activation="gelu_tanh"))
    assert "_addmm_activation" not in cublas.ways(Case(8, 8, 8, bias=True, activation="gelu"))
    assert "addmm" in cublas.ways(Case(8, 8, 8, bias=True, residual=True))


def test_torch_compile_takes_our_options_and_joins_only_where_it_can_fuse():
    assert list(inductor.triton_ways(Case(8, 8, 8))) == ["max-autotune"]  # unknown options raise
    assert list(inductor.fusing_ways(Case(8, 8, 8, residual=True))) == ["torch.compile"]
    assert not inductor.fusing_ways(Case(8, 8, 8, bias=True))
