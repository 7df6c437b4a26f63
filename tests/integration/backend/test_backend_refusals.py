"""What the pass must leave, and the reasons that it gives."""

import pytest
import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

from cutegemm.backend import compile_report, compiler
from tests.integration.backend.harness import K, M, N, check, compiled, fused, notes, randn, weight

CHAINED = "chained_gemm"


def reason():
    (entry,) = compile_report().left
    return entry.reason


@pytest.mark.parametrize(
    ("function", "inputs", "why"),
    [
        (F.linear, lambda: (randn(M, K).float(), weight().float()), "float32"),
        (F.linear, lambda: (randn(M, K).double(), weight().double()), "float64"),
        (torch.bmm, lambda: (randn(2, M, K), randn(2, K, N)), "batch"),
        (F.linear, lambda: (randn(0, K), weight()), "empty"),
    ],
)
def test_products_that_stay_with_torch(function, inputs, why, log):
    a, b = inputs()
    assert torch.equal(compiled(lambda a, b: function(a, b))(a, b), function(a, b))
    assert why in reason()
    assert not log


def test_cpu_tensors_stay_with_torch(monkeypatch):
    monkeypatch.setattr(compiler, "compile_fx_inner", compiler._skip)
    check(lambda x, w: F.gelu(x @ w.T), randn(M, K), weight())
    assert "on cpu" in reason()
    assert not fused()


def tanh_too(y):
    inner = torch.tanh(0.7978845608 * (y + 0.044715 * y**3))
    return (0.5 * y * (1 + inner)).sin(), inner


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("after", "why"),
    [
        (lambda y, r: (F.gelu(y).sin(), y), "gelu is not fused: its input has another reader"),
        (lambda y, r: F.relu(y) * y.sum(), "relu is not fused"),
        (lambda y, r: tanh_too(y), "gelu_tanh is not fused"),
        (lambda y, r: ((y + r).sin(), y * r), "the product has another reader"),
        (lambda y, r: torch.add(y, r, alpha=2), "the addend is scaled"),
        (lambda y, r: y + r[0], "neither one row nor a matrix"),
        (lambda y, r: y + r[..., :1], "neither one row nor a matrix"),
        (lambda y, r: y + torch.stack([r, -r]), "neither one row nor a matrix"),
        (lambda y, r: y.flatten(1) + r.flatten(1)[0], "neither one row nor a matrix"),
    ],
)
def test_what_follows_and_cannot_be_fused(after, why, training, log):
    inputs = randn(3, M, K), weight(), randn(3, M, N)
    check(lambda x, w, r: after(x @ w.T, r), *inputs, training=training)
    assert fused() == ["gemm"]
    assert why in notes()


@pytest.mark.parametrize(
    "after",
    [
        F.leaky_relu,
        lambda y: F.leaky_relu(y, 1e-6),
        F.mish,
        ACT2FN["quick_gelu"],
        lambda y: 0.5 * y * (1 + torch.tanh(0.7978845608 * (y + 0.0440 * y**3))),
        lambda y: y.clamp(max=30000).relu(),
        lambda y: torch.where(y > 0, y, 0),  # which drops NaN
        lambda y: y.half().relu().bfloat16(),
        lambda y: y.view(-1, 1)[:9] * y.view(1, -1).sigmoid(),
        lambda y: y.T.relu(),
        lambda y: y + y,
        lambda y: y + 1,
    ],
)
def test_functions_that_only_resemble_an_epilogue(after, log):
    x, w = randn(M, K), weight()
    result = compiled(lambda x, w: after(x @ w.T))(x, w)
    # A chain rounds the product first only if it compares values.
    y = x.float() @ w.float().T
    rounded, unrounded = (after(each).to(result.dtype) for each in (y.bfloat16(), y))
    nearer = rounded.where((result - rounded).abs() < (result - unrounded).abs(), unrounded)
    torch.testing.assert_close(result, nearer)
    assert fused() in (["gemm"], ["chained_gemm"])


@pytest.mark.parametrize(
    "guarded",
    [
        lambda y: torch.where(y.isinf(), 0, y).relu(),
        lambda y: F.gelu(torch.where(y == torch.inf, 0, y)),
        lambda y: F.silu(torch.where(y == -torch.inf, 0, y)),
    ],
)
def test_a_guard_against_overflow_is_kept(guarded, log):
    x = torch.full((M, K), 300.0, dtype=torch.float16)
    w = torch.cat([x, -x, x / 2**15])
    result = compiled(lambda x, w: guarded(x @ w.T))(x, w)
    torch.testing.assert_close(result, guarded(x @ w.T), equal_nan=True)
    assert fused() in (["gemm"], ["chained_gemm"])


def test_a_dropout_that_is_on_keeps_the_residual_out(log):
    x, w, r = randn(M, K), weight(), randn(M, N)
    result = compiled(lambda x, w, r: r + F.dropout(x @ w.T, 0.5, True))(x, w, r)
    assert "gemm residual" not in fused()
    assert 0.4 < (result == r).float().mean() < 0.6


def test_a_second_residual(log):
    check(lambda x, w, r, s: x @ w.T + r + s, randn(M, K), weight(), randn(M, N), randn(M, N))
    assert fused() == ["chained_gemm"]


def test_a_third_residual(log):
    tiles = (randn(M, N) for _ in range(3))
    check(lambda x, w, r, s, t: x @ w.T + r + s + t, randn(M, K), weight(), *tiles)
    assert fused() == ["gemm residual"]
    assert "one bias and one residual" in notes()


def up_is_returned(x, u, v):
    up = x @ v.T
    return F.silu(x @ u.T) * up, up


def activation_is_returned(x, u, v):
    activated = F.silu(x @ u.T)
    return activated * (x @ v.T), activated


def interleaved(x, u, v):
    y = x @ u.T
    return F.silu(y[:, ::2]) * y[:, 1::2]


def halves_of_rows(x, u, v):
    gate, up = (x @ u.T).chunk(2, 0)
    return F.silu(gate) * up


def whole_is_returned(x, u, v):
    y = x @ u.T
    gate, up = y.chunk(2, 1)
    return F.silu(gate) * up, y


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, u, v: F.silu(x @ u.T) * (x.flip(0) @ v.T), ["gemm silu", CHAINED]),
        (lambda x, u, v: F.silu(x @ u.T + v[:, 0]) * (x @ v.T), ["gemm bias silu", CHAINED]),
        (lambda x, u, v: F.silu(x @ u.T) * (x @ v[:1].T), ["gemm", CHAINED]),
        (lambda x, u, v: torch.sigmoid(x @ u.T) * (x @ v.T), ["gemm", CHAINED]),
        (up_is_returned, ["gemm", CHAINED]),
        (activation_is_returned, ["gemm silu", CHAINED]),
        (interleaved, ["gemm"]),
        (halves_of_rows, ["gemm"]),
        (whole_is_returned, ["gemm"]),
    ],
)
def test_pairs_that_are_not_gated_linear(function, expected, log):
    check(function, randn(M, K), weight(), weight())
    assert fused() == expected
