"""The problem handed to the kernel, carried out on the CPU from its addresses and strides alone."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import meta
from strategies import exact_result, gemm_arguments

from cutegemm.calls.launch import replace_operands
from cutegemm.calls.lowering import lower
from cutegemm.calls.request import GEMM, LINEAR, Request, check_arguments


def lowered(request):
    return lower(request, check_arguments(request))


def emulate(request, swap):
    shape = check_arguments(request)
    out = torch.empty(shape, dtype=request.a.dtype) if request.out is None else request.out
    if not out.numel():
        return out
    plan = lower(request, shape)
    _, a, b, *_ = replace_operands(plan, request)
    problem = plan.problem.swapped() if swap else plan.problem
    m, n, k = problem.m, problem.n, problem.k
    assert problem.signature().a_aligned and problem.signature().b_aligned
    for offsets in plan.offsets():
        places = list(zip((a, b, out, request.c, request.bias), offsets, strict=True))
        if swap:
            places[:2] = places[1], places[0]
        assert all((tensor.data_ptr() + offset) % 16 == 0 for tensor, offset in places[:2])
        operands = (problem.a, problem.b, problem.out, problem.c, problem.bias)
        shapes = ((m, k), (n, k), (m, n), (m, n), (m, n))
        mA, mB, mOut, *addends = (
            tensor.as_strided(
                (*matrix, *problem.batch), operand.strides, tensor.storage_offset() + offset // 2
            )
            for (tensor, offset), operand, matrix in zip(places, operands, shapes, strict=True)
            if operand
        )
        sums = torch.einsum("mkij,nkij->mnij", mA.double(), mB.double())
        mOut.copy_(sum(addends, sums))
    return out


@settings(max_examples=400)
@given(gemm_arguments("cpu", st.sampled_from([0, 1, 1, 2, 5, 8, 8, 16])), st.booleans())
def test_any_shapes_and_strides_give_matmuls_result(arguments, swap):
    assert torch.equal(emulate(Request(GEMM, **arguments), swap), exact_result(**arguments))


@pytest.mark.parametrize("a", [meta(64, 32), meta(32, 64).T, meta(64, 384)[:, :32]])
@pytest.mark.parametrize("b", [meta(32, 40), meta(40, 32).T, meta(32, 40).expand(3, 32, 40)])
def test_aligned_operands_are_not_copied(a, b):
    assert lowered(Request(GEMM, a, b)).copies == (None, None)


def test_a_batch_that_shares_its_weight_becomes_rows():
    problem = lowered(Request(LINEAR, meta(4, 3, 5, 32), meta(40, 32), meta(40))).problem
    assert (problem.m, problem.n, problem.k, problem.batch) == (60, 40, 32, (1, 1))


def test_attention_heads_take_one_launch():
    q, k = (meta(2, 50, 12, 64).transpose(1, 2) for _ in range(2))
    found = lowered(Request(GEMM, q, k.mT))
    assert (found.problem.batch, len(found.offsets()), found.copies) == ((12, 2), 1, (None, None))


def test_an_expanded_batch_is_copied_once():
    b = meta(33, 7).expand(100, 33, 7)
    assert lowered(Request(GEMM, meta(100, 8, 40)[..., :33], b)).copies[1].shape == (1, 33, 7)
