"""Chains, reductions and joined weights in each kernel, and each function of a chain."""

import math
from dataclasses import replace

import pytest
import torch
from kinds import each_of, trials
from reference import integers, meta
from test_kernels import assert_exact, runners

from cutegemm.kernels.parts import chains
from cutegemm.lab.library import emulate_product, small_gpu
from cutegemm.ops.chained_gemm import ChainedGemm, chained_gemm
from cutegemm.ops.gated_linear import GatedLinear
from cutegemm.ops.joined_linear import JoinedLinear
from cutegemm.runtime.compiler import compile_kernels


def chained(m, n, k, chain, reduction, tiles):
    loads = integers(n), *(integers(m, n) for _ in range(tiles))
    return ChainedGemm(integers(m, k), integers(n, k).T, None, chain, reduction, *loads)


@pytest.mark.hopper
@each_of("plain")
def test_exact_with_a_chain(kernel):
    for (m, n, k), choice in trials(kernel):
        request = chained(m - 1, n, k, "store(x * t1 + t0); where(lt(x, t0), t2, -x)", None, 2)
        assert_exact(choice, request, request.reference(), every=False)


@pytest.mark.hopper
@each_of("plain")
def test_partial_log_sum_exps(kernel):
    for (m, n, k), choice in trials(kernel):
        request = chained(m - 1, n, k, "x + t0", "log-sum-exp", 0)
        logits, partials = request.reference()
        for _, run in runners(choice, request, every=False):
            found = run()
            assert torch.equal(found[0][:, :n], logits[:, :n].bfloat16())
            torch.testing.assert_close(found[1], partials, rtol=1e-5, atol=0)


@pytest.mark.hopper
@each_of("summing")
def test_exact_with_column_sums(kernel):
    for (m, n, k), choice in trials(kernel):
        request = chained(m - 1, n, k, "store(x + t0); x * t1", "column sums", 1)
        assert_exact(choice, request, request.reference())


@pytest.mark.hopper
@each_of("plain")
def test_exact_with_joined_weights(kernel):
    if kernel.config.thread_loads:
        pytest.skip("joined weights are aligned")
    for (m, n, k), choice in trials(kernel):
        weights = [integers(rows, k) for rows in (n, 2 * n, n)]
        request = JoinedLinear(integers(m, k), *weights, *(integers(len(x)) for x in weights))
        assert_exact(choice, request, request.reference(), every=False)


@pytest.mark.hopper
@each_of("gated")
def test_exact_when_gated_with_biases(kernel):
    for (m, n, k), choice in trials(kernel):
        weights = integers(n, k), integers(n, k)
        request = GatedLinear(integers(m, k), *weights, "relu", integers(n), integers(n))
        assert_exact(choice, request, request.reference(), every=False)


@pytest.mark.hopper
def test_a_reduction_copies_a_tile_that_tma_cannot_load():
    request = chained(300, 136, 72, "x * t1", "column sums", 1)
    for tile in (integers(136, 300).T, integers(300, 137)[:, 1:]):
        found = chained_gemm(
            request.a, request.b, "x * t1", request.t0, tile, reduction="column sums"
        )
        for result, exact in zip(found, replace(request, t1=tile).reference(), strict=True):
            assert torch.equal(result, exact.to(result.dtype))


SPECIAL = [0.0, 1e-30, 1e-4, 0.005, 0.01, 0.3, 1.0, 2.5, 9.0, 100.0, 3e38, math.inf, math.nan]
TRUTHS = ("lt", "le", "gt", "ge", "eq", "ne")
EXPRESSIONS = [
    *(f"{name}(t1)" for name in chains.UNARY if name != "logical_not"),
    *(f"{name}(t1, t2)" for name in chains.BINARY if name[:7] != "logical" and name not in TRUTHS),
    *(f"where({name}(t1, t2), 1, 2)" for name in TRUTHS),
    *(f"where(logical_{name}(lt(t1, 1), logical_not(gt(t2, 0))), 1, 2)" for name in ("and", "or")),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def test_every_function_is_torchs_at_special_values(device):
    """Each block of 32 rows takes one expression, on every pair of values. The CPU emulates."""
    values = torch.tensor([*SPECIAL, *(-x for x in SPECIAL), *[1.5] * 6], device=device)
    chain = "; ".join(f"x = where(eq(t0, {i}), {each}, x)" for i, each in enumerate(EXPRESSIONS))
    which = torch.arange(len(EXPRESSIONS), device=device).repeat_interleave(32).float()[:, None]
    a, b = (torch.zeros(x, dtype=torch.bfloat16, device=device) for x in ((len(which), 8), (8, 32)))
    loads = which, values.repeat(len(EXPRESSIONS))[:, None], values
    request = ChainedGemm(a, b, None, chain, None, *loads)
    if device == "cuda":
        (found,) = chained_gemm(a, b, chain, *loads)
    else:
        plan = request.plan(small_gpu(16))
        (found,), _ = emulate_product(request, plan, *compile_kernels([plan.spec.kernel]))
    pairs = zip(found.split(32), request.reference()[0].bfloat16().split(32), strict=True)
    for expression, (ours, torchs) in zip(EXPRESSIONS, pairs, strict=True):
        close = torch.isclose(ours, torchs, rtol=2**-7, atol=2e-38, equal_nan=True)
        assert close.all(), (expression, ours[~close][:4], torchs[~close][:4])


@pytest.mark.parametrize(
    ("chain", "words"),
    [
        ("", "cannot be read"),
        ("x +", "cannot be read"),
        ("import os", "no arithmetic"),
        ("open('x')", "unknown"),
        ("x.real", "unknown"),
        ("x + t0", "'t0', which is unknown"),
        ("tanh(x, x)", "unknown"),
        ("store(x); store(x); x", "over 2 tiles or outputs"),
    ],
)
def test_a_chain_is_only_arithmetic(chain, words):
    with pytest.raises(ValueError, match=words):
        ChainedGemm(meta(8, 8), meta(8, 8), None, chain).validate()
