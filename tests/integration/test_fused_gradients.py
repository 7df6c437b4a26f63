"""Gradients that an epilogue finishes: `mlp`'s, a weight's running sum, and a user's derivative."""

import pytest
import torch
import torch.nn.functional as F

from cutegemm import gated_linear, linear, mlp
from cutegemm.lab.library import emulate_product, small_gpu
from cutegemm.ops.gated_linear import GatedLinear
from cutegemm.ops.user_activations import as_text
from cutegemm.runtime.compiler import compile_kernels
from tests.integration.cases import ACTIVATIONS, error, normal


def with_gradients(function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    seed = torch.linspace(-1, 1, out.numel()).bfloat16().to(out).view(out.shape)
    return [out, *torch.autograd.grad(out, leaves, seed)]


def assert_as_exact_as_torch(ours, theirs, *inputs):
    exact = with_gradients(theirs, *(x.double() for x in inputs))
    results = with_gradients(ours, *inputs), with_gradients(theirs, *inputs), exact
    for i, (found, eager, true) in enumerate(zip(*results, strict=True)):
        assert (found.shape, found.dtype) == (eager.shape, eager.dtype)
        assert error(found, true) <= 1.5 * error(eager, true), i


def layers(device, hidden=136):
    """x, then `mlp`'s weights, biases, residual and w_up."""
    shapes = (hidden, 64), (72, hidden), (hidden,), (72,), (3, 50, 72), (hidden, 64)
    return normal(3, 50, 64, device=device), *(normal(*x, device=device) / 8 for x in shapes)


def our_mlp(activation):
    def run(x, w_in, w_out, b_in, b_out, residual, w_up=None):
        return mlp(x, w_in, w_out, b_in, b_out, activation=activation, w_up=w_up, residual=residual)

    return run


def torchs_mlp(activation):
    def run(x, w_in, w_out, b_in, b_out, residual, w_up=None):
        hidden = ACTIVATIONS[activation](F.linear(x, w_in, b_in))
        return (
            F.linear(hidden if w_up is None else hidden * F.linear(x, w_up), w_out, b_out)
            + residual
        )

    return run


@pytest.mark.parametrize(
    ("activation", "gated", "hidden"),
    [("relu", False, 136), ("gelu", False, 136), ("gelu_tanh", False, 133), ("silu", True, 136)],
)
def test_mlp(activation, gated, hidden, device):
    inputs = layers(device, hidden)[: 6 + gated]
    assert_as_exact_as_torch(our_mlp(activation), torchs_mlp(activation), *inputs)


def test_mlp_makes_no_pass_over_the_hidden_gradient(log):
    x, *parameters = (each.requires_grad_() for each in layers("cpu")[:5])
    with torch.profiler.profile(record_shapes=True) as profile:
        mlp(x, *parameters).sum().backward()
    assert [name for name, *_ in log][2:] == ["chained_gemm", "gemm", "gemm", "gemm"]
    assert "aten::gelu_backward" not in {event.name for event in profile.events()}


def test_mlp_compiles_and_takes_autocast(fresh_compiler, log):
    inputs = [x.float() for x in layers("cpu")]
    with torch.autocast("cpu", torch.bfloat16):
        eager = with_gradients(our_mlp("silu"), *inputs)
        run = torch.compile(our_mlp("silu"), backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(with_gradients(run, *inputs), eager)


def test_mlp_refuses_what_it_cannot_differentiate():
    x, w_in, w_out = (each.requires_grad_() for each in layers("cpu")[:3])
    with pytest.raises(ValueError, match="activation is 'tanh'"):
        mlp(x, w_in, w_out, activation="tanh")
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(mlp(x, w_in, w_out).sum(), x, create_graph=True)


def test_a_gate_with_biases(device):
    x, w_gate, _, b_gate, _, _, w_up = layers(device)
    assert_as_exact_as_torch(
        lambda x, g, u, a, b: gated_linear(x, g, u, b_gate=a, b_up=b),
        lambda x, g, u, a, b: F.silu(F.linear(x, g, a)) * F.linear(x, u, b),
        *(x, w_gate, w_up, b_gate, b_gate.flip(0)),
    )


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_a_weights_gradient_is_added_to_the_existing_one(compiles, device, fresh_compiler):
    x, weight = (each.requires_grad_() for each in layers(device)[:2])
    total = torch.ones_like(weight, dtype=torch.float32).detach()

    def step(x):
        return linear(x, weight, activation="relu", weight_grad=total).sum()

    run = torch.compile(step, backend="aot_eager", fullgraph=True) if compiles else step
    for batch in x:
        run(batch).backward()
    active = (F.linear(x.double(), weight.double()) > 0).double()
    assert error(total, 1 + active.flatten(0, 1).T @ x.double().flatten(0, 1)) < 1e-6
    assert weight.grad is None and x.grad is not None


def test_a_sum_of_another_shape_is_refused():
    x, weight = layers("cpu")[:2]
    with pytest.raises(ValueError, match=r"weight_grad is .* shape \(136, 64\)"):
        linear(x, weight, weight_grad=weight.T.float())


def cube(v):
    return v * v * v


def slope(v):
    return 3.0 * v * v


@pytest.mark.hopper
def test_a_users_activation_with_its_derivative():
    x, w_gate, _, bias, _, _, w_up = layers("cuda")
    own = {"activation": cube, "derivative": slope}
    assert_as_exact_as_torch(
        lambda x, w, b: linear(x, w, b, **own), lambda *xs: F.linear(*xs) ** 3, x, w_gate, bias
    )
    assert_as_exact_as_torch(
        lambda x, g, u: gated_linear(x, g, u, **own),
        lambda x, g, u: F.linear(x, g) ** 3 * F.linear(x, u),
        *(x, w_gate, w_up),
    )
    out = linear(x.requires_grad_(), w_gate, **own)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(out.sum(), x, create_graph=True)[0].sum().backward()


def test_a_gate_saves_its_two_derivatives_in_the_emulator():
    x, w_gate, w_up = (torch.randint(-1, 2, (rows, 8)).bfloat16() for rows in (20, 16, 16))
    call = GatedLinear(x, w_gate, w_up, as_text(cube, slope), saves=True)
    plan, (gate, up) = call.plan(small_gpu(2)), (x.float() @ w.float().T for w in (w_gate, w_up))
    outs, _ = emulate_product(call, plan, *compile_kernels([plan.spec.kernel]))
    for out, exact in zip(outs, (gate**3 * up, 3 * gate**2 * up, gate**3), strict=True):
        assert torch.equal(out, exact.bfloat16())


def test_a_derivative_needs_a_dsl_activation():
    with pytest.raises(TypeError, match="derivative is for a DSL activation"):
        linear(*layers("cpu")[:2], activation="relu", derivative=slope)


def test_mlp_trains_in_one_graph(fresh_compiler):
    ours = torch.compile(our_mlp("gelu"), backend="aot_eager", fullgraph=True)
    assert_as_exact_as_torch(ours, torchs_mlp("gelu"), *layers("cpu")[:6])
