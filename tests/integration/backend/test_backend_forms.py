"""The forms that the pass fuses."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

from cutegemm.backend import compile_report
from tests.integration.backend.harness import K, M, N, check, compiled, fused, notes, randn, weight

pytestmark = pytest.mark.usefixtures("log")
both_modes = pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])


def rows():
    return randn(3, M // 3, K)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w, b, r: F.linear(x, w), "gemm"),
        (lambda x, w, b, r: F.linear(x, w, b), "gemm bias"),
        (lambda x, w, b, r: b + x @ w.T, "gemm bias"),
        (lambda x, w, b, r: x @ w.T + b[None, None], "gemm bias"),
        (lambda x, w, b, r: r + F.dropout(F.linear(x, w, b), 0.5, False), "gemm bias residual"),
        (lambda x, w, b, r: (x @ w.T + r + b).relu(), "gemm bias residual relu"),
        (lambda x, w, b, r: F.linear(x, w).add_(b).add_(r).relu_(), "gemm bias residual relu"),
        (lambda x, w, b, r: F.linear(x.transpose(0, 1), w, b), "gemm bias"),
        (lambda x, w, b, r: torch.einsum("btk,nk->btn", x, w) + b, "gemm bias"),
        (lambda x, w, b, r: torch.addmm(r[0], x[0], w.T, alpha=0.5, beta=-2), "gemm residual"),
        (lambda x, w, b, r: torch.addmm(b, x[0], w.T, beta=3), "gemm residual"),
        (lambda x, w, b, r: torch.addmm(r[0] * torch.nan, x[0], w.T, beta=0), "gemm"),
        (lambda x, w, b, r: x[0] @ w.T + r[0].T.contiguous().T, "gemm residual"),
        (lambda x, w, b, r: F.linear(x[0, :1], w, b) + r[0, :1], "gemm bias residual"),
        (lambda x, w, b, r: F.linear(x, w, b) + r.float(), "gemm bias residual"),
    ],
)
def test_sums(function, expected, log):
    check(function, rows(), weight(), randn(N), randn(3, M // 3, N))
    assert [name for name, *_ in log] == ["gemm"]
    assert fused() == [expected]


def by_erf(x):
    return x * 0.5 * (1.0 + torch.erf(x / 1.41421))


def by_sigmoid(x):
    return x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


ACTIVATIONS = {
    "relu": [F.relu, lambda x: x.clamp(min=0), lambda x: torch.maximum(x, torch.zeros_like(x))],
    "gelu": [F.gelu, ACT2FN["gelu_python"], by_erf],
    "gelu_tanh": [nn.GELU("tanh"), ACT2FN["gelu_new"], ACT2FN["gelu_fast"], by_sigmoid],
    "silu": [nn.SiLU(inplace=True), lambda x: x * x.sigmoid(), lambda x: F.silu(x.float()).to(x)],
}


@both_modes
@pytest.mark.parametrize(
    ("name", "activation"), [(name, f) for name, forms in ACTIVATIONS.items() for f in forms]
)
def test_activations(name, activation, training):
    def layer(x, w, b):
        return activation(F.linear(x, w, b))

    check(layer, rows(), weight(), randn(N), training=training)
    keeps = training and activation is not F.relu  # whose gradient reads only its result
    assert fused() == [f"gemm{'_keeping' * keeps} bias {name}"]
    assert fused(backward=True) == ["gemm"] * 2 * training
    assert not compile_report().left


class Block(nn.Module):
    """GPT-2's MLP."""

    def __init__(self):
        super().__init__()
        self.up, self.down = Conv1D(N, K), Conv1D(K, N)
        self.activation, self.dropout = ACT2FN["gelu_new"], nn.Dropout(0.0)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.2)

    def forward(self, x):
        return x + self.dropout(self.down(self.activation(self.up(x))))


@both_modes
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_conv1d_block(training, autocast, log):
    dtype = torch.float32 if autocast else torch.bfloat16
    check(Block().to(dtype), rows().to(dtype), training=training, autocast=autocast)
    assert fused() == [f"gemm{'_keeping' * training} bias gelu_tanh", "gemm bias residual"]
    assert [entry.layer for entry in compile_report().fused][:2] == ["up", "down"]
    assert len(log) == 2 + 4 * training


def test_a_master_weight_gets_its_gradient_in_float32(log):
    check(nn.Linear(K, N, bias=False), rows().float(), training=True, autocast=True)
    assert [keywords["out_dtype"] for _, _, keywords in log[1:]] == [torch.float32] * 2


@both_modes
def test_an_activation_that_ends_in_float32(training):
    """CUDA's autocast does this to GELU written with `pow`."""
    check(lambda x, w: ACT2FN["gelu_new"]((x @ w.T).float()), rows(), weight(), training=training)
    assert fused() == [f"gemm{'_keeping' * training} gelu_tanh"]


@pytest.mark.parametrize(
    ("function", "inference", "training"),
    [
        (lambda y, g, r: F.gelu(y) + r, "gemm gelu post_residual", "gemm_keeping gelu"),
        (lambda y, g, r: r + g * y, "gemm gamma post_residual", "chained_gemm"),
        (lambda y, g, r: r + g.detach() * y, *["gemm gamma post_residual"] * 2),
        (lambda y, g, r: y.relu() * g + r, "gemm relu gamma post_residual", "chained_gemm"),
        (lambda y, g, r: r.float() + g.float() * y, "gemm gamma post_residual", "gemm"),
        (lambda y, g, r: (y + r).relu() + r, *["chained_gemm"] * 2),
        (lambda y, g, r: torch.add(y * g, r, alpha=2), "gemm", "gemm"),
        (lambda y, g, r: y * g + r[0], "gemm", "gemm"),
        (lambda y, g, r: y * r + r, *["chained_gemm"] * 2),
        (lambda y, g, r: (y * g + r, y), *["chained_gemm"] * 2),
    ],
)
def test_layer_scale_and_a_residual_after_the_activation(function, inference, training):
    inputs = rows(), weight(), randn(N), randn(3, M // 3, N)
    for is_training, expected in ((False, inference), (True, training)):
        torch.compiler.reset()
        check(lambda x, w, g, r: function(x @ w.T, g, r), *inputs, training=is_training)
        assert fused()[-1] == expected


def test_products_that_are_added():
    def three(x, u, v, w):
        return x @ u.T + x @ v.T + x @ w.T

    check(three, rows(), weight(), weight(), weight(), training=True)
    assert fused() == ["gemm", "gemm residual", "gemm residual"]
    assert fused(backward=True).count("gemm residual") == 2  # the three parts of x's gradient


def test_an_operand_that_is_overwritten_afterwards():
    def layer(x, w, r):
        y = x @ w.T
        x.mul_(2)
        r.add_(1)
        return y + r, x

    check(layer, rows(), weight(), randn(3, M // 3, N))
    assert fused() == ["gemm residual"]


def halves(x, w, cut):
    gate, up = cut(F.linear(x, w))
    return up * F.silu(gate)


@both_modes
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x, u, v: F.silu(F.linear(x, u)) * F.linear(x, v), "silu"),
        (lambda x, u, v: (x @ v.T) * ACT2FN["gelu_new"](x @ u.T), "gelu_tanh"),
        (lambda x, u, v: F.relu(x @ u.T) * (x @ v.T), "relu"),
        (lambda x, u, v: halves(x, u, lambda y: y.chunk(2, -1)), "silu"),
        (lambda x, u, v: halves(x, u, lambda y: y.split([N // 2] * 2, 2)[::-1]), "silu"),
        (lambda x, u, v: halves(x, u, lambda y: (y[..., : N // 2], y[..., N // 2 :])), "silu"),
    ],
)
def test_gated_pairs(function, name, training, log):
    check(function, rows(), weight(), weight(), training=training)
    assert fused() == [f"gated_linear{'_keeping' * training} {name}"]
    assert sum(call.startswith("gated") for call, *_ in log) == 1


def test_a_gated_pair_under_autocast():
    def swiglu(x, u, v):
        return F.silu(F.linear(x, u)) * F.linear(x, v)

    check(swiglu, *(x.float() for x in (rows(), weight(), weight())), training=True, autocast=True)
    assert fused() == ["gated_linear_keeping silu"]


def test_the_halves_are_not_copied(log):
    w = weight()
    compiled(lambda x, w: halves(x, w, lambda y: y.chunk(2, -1)))(rows(), w)
    ((_, (_, gate, up), _),) = log
    assert (gate.data_ptr(), up.data_ptr()) == (w.data_ptr(), w[N // 2 :].data_ptr())


class Attention(nn.Module):
    def __init__(self, width=K, returns_keys=False):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(width, width, bias=name != "k") for name in "qkv")
        self.returns_keys = returns_keys

    def forward(self, x):
        layers = self.q, self.k, self.v
        q, k, v = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in layers)
        return F.scaled_dot_product_attention(q, k, v), k if self.returns_keys else None


@both_modes
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_projections_share_a_call_and_follow_their_weights(training, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    model = Attention().to(dtype)
    run = compiled(model)
    for _ in range(2):
        check(model, rows().to(dtype), training=training, autocast=autocast, run=run)
        model.v.weight.data.neg_()
    assert fused() == ["joined_linear bias", "attention" + "_keeping" * training]
    assert "in one call with k, v" in notes()


def test_the_projections_of_one_token_share_a_call_and_no_weight_is_copied(log):
    model = Attention().bfloat16()
    check(model, randn(2, 1, K))
    ((name, (_, *weights), _), _) = log
    assert name == "joined_linear"
    assert [x.data_ptr() for x in weights] == [x.weight.data_ptr() for x in model.children()]


def test_projections_that_are_returned_stay_apart():
    check(Attention(returns_keys=True).bfloat16(), randn(2, 8, K))
    assert fused()[:3] == ["gemm bias", "gemm", "gemm bias"]


def test_a_checkpointed_block_is_computed_again(log):
    block = Block().bfloat16().requires_grad_(False)

    def twice(x):
        return checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=False)

    x = rows().requires_grad_()
    (expected,) = torch.autograd.grad(twice(x).sum(), x)
    y = compiled(twice)(x)
    log.clear()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], expected, atol=0.1, rtol=0.05)
    assert [name for name, *_ in log].count("gemm_keeping") == 2


def test_the_branches_of_a_cond():
    def choose(x, w):
        return torch.cond(
            x.sum() > 0, lambda: F.linear(x, w).relu(), lambda: F.silu(F.linear(x, w))
        )

    check(choose, rows(), weight())
    assert sorted(fused()) == ["gemm relu", "gemm silu"]


@both_modes
def test_dynamic_shapes_compile_once(training):
    class Both(Block):
        def forward(self, x):
            return halves(super().forward(x), self.up.weight.T, lambda y: y.chunk(2, -1))

    model = Both().bfloat16()
    run = compiled(model, dynamic=True)
    for batch, length in ((3, 8), (2, 5), (7, 64), (4, 4)):
        check(model, randn(batch, length, K), training=training, run=run)
    assert len(compile_report().graphs) == 1
    assert [each.split()[-1] for each in fused()] == ["gelu_tanh", "residual", "silu"]


def test_a_size_that_depends_on_data():
    def selected(x, w, b):
        return F.linear(x[x[:, 0] > 0], w, b).relu()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(selected, randn(M, K), weight(), randn(N))
    assert fused() == ["gemm bias relu"]
    assert "?×48×32" in str(compile_report())
