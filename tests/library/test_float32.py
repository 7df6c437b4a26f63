"""Products of float32 operands: at full accuracy, and in TF32 where torch's setting allows it."""

import itertools

import pytest
import torch

import cutegemm
from cutegemm.bench.choices import runner
from cutegemm.bench.float32 import precision
from cutegemm.kernels.gemm.planner.ranking import rank
from cutegemm.lab.library import emulate_product, small_gpu
from cutegemm.ops.gated_linear import GatedLinear
from cutegemm.ops.gemm import Gemm, Linear
from cutegemm.runtime.cache import fetch_kernels
from cutegemm.runtime.compiler import compile_kernels
from cutegemm.runtime.device import H100_SXM
from cutegemm.runtime.local import local_device

FULL, TF32 = 2.0**-21, 2.0**-11  # bounds on the relative L2 error of a short sum
LARGEST, INF = torch.finfo(torch.float32).max, torch.inf
both = pytest.mark.parametrize("tf32", [False, True], ids=["full", "tf32"])
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])


def error(found, exact):
    return float((found.double() - exact).norm() / exact.norm())


def by_the_kernels(call):
    if next(call.tensors())[1].is_cuda:
        return runner(call, None)(call)[0]
    gpu = small_gpu(4)
    return emulate_product(call, call.plan(gpu), *compile_kernels(call.kernels(gpu)))[0][0]


@devices
@both
def test_a_batch_with_neither_operand_along_k(device, tf32):
    a, b = torch.randn(2, 75, 70, device=device).mT, torch.randn(75, 40, device=device)
    with precision(tf32):
        found = by_the_kernels(Gemm(a, b.expand(2, -1, -1)))
    assert FULL * tf32 < error(found, a.double() @ b.double()) < (TF32 if tf32 else FULL)


@devices
def test_special_values_come_out_as_torchs(device):
    """Each sum has one term that is not zero, so that its order cannot matter."""
    finite = [0.0, 1.0, -1 / 3, 1e-45, 2e-38, -3e-35, 1e-20, 1e20, LARGEST, -LARGEST]
    values = torch.tensor([*finite, INF, -INF, torch.nan], device=device)
    values = torch.cat(
        [values, torch.tensor([0x7F800001], device=device).int().view(torch.float32)]
    )
    a = torch.zeros(len(values), 40, device=device)
    a[:, 33] = values
    found, expected = by_the_kernels(Linear(a, a)), values[:, None] * values
    subnormal = (values != 0) & (values.abs() < torch.finfo(torch.float32).tiny)
    is_loose = (subnormal[:, None] | subnormal) & expected.isfinite()
    close = {"rtol": 2.0**-21, "atol": 2.0**-147, "equal_nan": True}
    torch.testing.assert_close(found[~is_loose], expected[~is_loose], **close)
    # A subnormal operand counts as if it were a few of its last bits off.
    others = torch.maximum(values.abs()[:, None], values.abs()).clamp(min=1)
    assert ((found - expected).abs() <= 2.0**-147 * others)[is_loose].all()


@pytest.mark.hopper
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
@pytest.mark.parametrize("shape", [(512, 512, 65536), (1024, 768, 768), (300, 260, 4096)], ids=str)
def test_full_accuracy_is_cublass(shape, draw):
    m, n, k = shape
    x, w = draw(m, k, device="cuda"), draw(n, k, device="cuda")
    exact = x.double() @ w.double().T
    assert error(cutegemm.linear(x, w), exact) < 1.5 * error(x @ w.T, exact)


@pytest.mark.hopper
@pytest.mark.parametrize("scales", [(1e-36, 1e30), (1e34, 1e-3), (1e-18, 1e-18), (1e18, 1e18)])
def test_accuracy_holds_at_the_ends_of_the_range(scales):
    x, w = (scale * torch.randn(256, 512, device="cuda") for scale in scales)
    exact = x.double() @ w.double().T
    assert error(cutegemm.linear(x, w), exact) < 1.5 * error(x @ w.T, exact)


@pytest.mark.hopper
@both
@pytest.mark.parametrize("gated", [False, True])
def test_every_plan(tf32, gated):
    x, w, up, bias = (
        torch.randn(*s, device="cuda") for s in ((300, 1100), *[(200, 1100)] * 2, (200,))
    )
    call = GatedLinear(x, w, up, None) if gated else Linear(x, w, bias)
    exact = x.double() @ w.double().T
    exact = exact * (x.double() @ up.double().T) if gated else exact + bias
    with precision(tf32):
        device = local_device()
        choices = [each.choice for each in rank(call.plan(device).problem, device)]
        fetch_kernels({call.plan(device, choice).spec.kernel for choice in choices})
        for choice in choices:
            run = runner(call, choice)
            run(call)[0].fill_(torch.nan)  # the next call gets the same memory
            assert error(run(call)[0], exact) < (TF32 if tf32 else FULL), choice


@pytest.mark.hopper
def test_a_repeated_call_follows_the_setting():
    x = torch.randn(64, 256, device="cuda")
    for tf32 in (False, True, False):
        with precision(tf32):
            assert (error(cutegemm.linear(x, x), x.double() @ x.double().T) > FULL) == tf32


def test_each_of_torchs_spellings_allows_tf32():
    call = Linear(*torch.empty(2, 64, 64, device="meta"))
    assert call.plan(H100_SXM).problem.promotes
    with precision(False):
        torch.backends.cuda.matmul.allow_tf32 = True
        assert call.plan(H100_SXM).float_copy is None
    with precision(False):
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        assert not call.plan(H100_SXM).problem.promotes


@devices
@both
def test_shapes_as_matmul_takes_them(device, tf32):
    lefts, rights = [(9,), (5, 9), (2, 1, 5, 9), (0, 9)], [(9,), (9, 7), (3, 9, 7)]
    for left, right in [*itertools.product(lefts, rights), ((4, 0), (0, 3))]:
        a, b = (torch.randint(-9, 9, shape, device=device).float() for shape in (left, right))
        with precision(tf32):
            assert torch.equal(cutegemm.gemm(a, b), a @ b), (left, right)


@devices
def test_gradients(device):
    shapes = (3, 50, 72), (40, 72), (40, 72), (24, 40), (24,)
    leaves = [torch.randn(shape, device=device).div(4).requires_grad_() for shape in shapes]
    x, gate, up, down, bias = leaves
    ours = cutegemm.linear(cutegemm.gated_linear(x, gate, up), down, bias, activation="gelu")
    x, gate, up, down, bias = wide = [each.detach().double().requires_grad_() for each in leaves]
    hidden = torch.nn.functional.silu(x @ gate.T) * (x @ up.T)
    exact = torch.nn.functional.gelu(hidden @ down.T + bias)
    seed = torch.randn_like(ours)
    found = ours, *torch.autograd.grad(ours, leaves, seed)
    expected = exact, *torch.autograd.grad(exact, wide, seed.double())
    assert max(map(error, map(torch.detach, found), map(torch.detach, expected))) < 4 * FULL
