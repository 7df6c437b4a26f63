"""The public calls against torch's, their gradients, their refusals, and torch.compile."""

import pytest
import torch
import torch.nn.functional as F

from cutegemm import layer_norm, rms_norm, rope, softmax
from cutegemm.ops import norms
from tests.integration.logged import logged_calls
from tests.rows.cases import BF16, E4M3, FP16, FP32, assert_quantised_alike, assert_rounded_once


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(9527)


def turn_halves(x, cos, sin):
    x, rest = x.tensor_split([cos.shape[-1]], -1)
    first, second = x.chunk(2, -1)
    return torch.cat((x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None], rest), -1)


def turn_neighbours(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


X, ROW, HEADS = (2, 3, 16), (16,), (2, 3, 2, 32)
# Ours, torch's, and the shapes of their arguments.
CALLS = {
    "softmax": (softmax, lambda x: x.softmax(-1), X),
    "softmax, dim 1": (lambda x: softmax(x, 1), lambda x: x.softmax(1), X),
    "rms_norm, bare": (rms_norm, lambda x: F.rms_norm(x, ROW, eps=2**-23), X),
    "rms_norm": (
        lambda x, w, r: rms_norm(x, w, eps=0.1, residual=r),
        lambda x, w, r: (F.rms_norm(x + r, ROW, w, 0.1), x + r),
        *(X, ROW, X),
    ),
    "layer_norm": (layer_norm, lambda x, w, b: F.layer_norm(x, ROW, w, b), X, ROW, ROW),
    "layer_norm, bias": (
        lambda x, b: layer_norm(x, None, b),
        lambda x, b: F.layer_norm(x, ROW) + b,
        *(X, ROW),
    ),
    "rope": (rope, turn_halves, HEADS, (2, 2, 16), (2, 2, 16)),
    "rope, interleaved": (
        lambda *xs: rope(*xs, interleaved=True),
        turn_neighbours,
        *(HEADS, (2, 32), (2, 32)),
    ),
}


def with_gradients(function, inputs, grads=None):
    leaves = [x.detach().requires_grad_() for x in inputs]
    outs = function(*leaves)
    outs = outs if isinstance(outs, tuple) else (outs,)
    grads = grads or [torch.randn_like(out) for out in outs]
    return [*(out.detach() for out in outs), *torch.autograd.grad(outs, leaves, grads)], grads


@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients_are_torchs(name):
    ours, theirs, *shapes = CALLS[name]
    inputs = [torch.randn(shape) for shape in shapes]
    found, grads = with_gradients(ours, inputs)
    wanted, _ = with_gradients(theirs, [x.double() for x in inputs], [x.double() for x in grads])
    for x, y in zip(found, wanted, strict=True):
        assert x.dtype == FP32
        assert_rounded_once(x, y)


@pytest.mark.parametrize("name", CALLS)
def test_gradcheck(name):
    """It also passes None for each result's gradient in turn."""
    ours, _, *shapes = CALLS[name]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    with logged_calls(wide=True):
        assert torch.autograd.gradcheck(ours, inputs, fast_mode=True)
        if name.startswith("rope"):
            assert torch.autograd.gradgradcheck(ours, inputs, fast_mode=True)


def test_a_gradient_that_nothing_needs_is_not_computed():
    x, weight = torch.randn(X, requires_grad=True), torch.randn(ROW)
    with logged_calls() as log:
        layer_norm(x, weight, weight).sum().backward()
        rms_norm(x, weight, residual=x)[1].sum().backward()
    assert [call[0] for call in log] == ["norm", "norm_backward", "add_norm"]


def test_the_default_eps_is_torchs():
    x = torch.full((2, 8), 1e-3, dtype=BF16)
    assert torch.equal(rms_norm(x), F.rms_norm(x, (8,)))


def test_types_follow_torchs_promotion_and_ignore_autocast():
    x = torch.randn(X, dtype=BF16, requires_grad=True)
    stream, weight = (torch.randn(shape, requires_grad=True) for shape in (X, ROW))
    with torch.autocast("cpu", FP16):
        assert softmax(x).dtype == rms_norm(x, weight).dtype == BF16
        out, summed = layer_norm(x, weight, residual=stream, out_dtype=BF16)
    assert out.dtype == BF16 and torch.equal(summed, x + stream)
    out.backward(torch.randn_like(out))
    assert torch.equal(x.grad, stream.grad.bfloat16()) and weight.grad.dtype == FP32


def test_an_8_bit_result_has_the_bits_of_quantize():
    assert_quantised_alike(layer_norm, *torch.randn(2, 11, 17, dtype=BF16), E4M3)


@pytest.mark.parametrize("shape", [(0, 16), (2, 0, 16), (3, 0)])
def test_empty_tensors(shape):
    x, weight = (torch.randn(each) for each in (shape, shape[-1:]))
    (out, grad_x, *sums), _ = with_gradients(layer_norm, (x, weight, weight))
    assert out.shape == grad_x.shape == with_gradients(softmax, [x])[0][1].shape == shape
    assert all(torch.equal(each, torch.zeros_like(weight)) for each in sums)
    assert rms_norm(x, out_dtype=E4M3)[1].shape == (*shape[:-1], 1)
    heads = x.new_empty(1, 2, *shape[-2:])
    assert rope(heads, heads[0, 0], heads[0, 0]).shape == heads.shape


def test_a_scalar_has_a_softmax():
    assert softmax(torch.tensor(3.0)).item() == 1


def test_rope_keeps_a_tokens_heads_together():
    q = torch.randn(2, 5, 3, 4, 8)[:, :, 0].transpose(1, 2)
    assert rope(q, q[0, 0], q[0, 1]).transpose(1, 2).is_contiguous()


def test_a_repeated_call_with_no_weight_is_not_checked_again(monkeypatch):
    x = torch.randn(X)
    first = rms_norm(x, eps=1.0)
    monkeypatch.setattr(norms.Norm, "check", None)
    assert torch.equal(rms_norm(x, eps=1.0), first)
    assert not torch.equal(rms_norm(x, eps=2.0), first)


def ones(*shape, **options):
    return torch.ones(shape, **options)


def second_derivative(function):
    x = torch.randn(X, requires_grad=True)
    torch.autograd.grad(function(x).square().sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: softmax([1.0]), TypeError, "x is a list"),
        (lambda: softmax(ones(2).double()), TypeError, "x is torch.float64"),
        (lambda: softmax(ones(2, 3), 2), IndexError, "from -2 to 1"),
        (lambda: softmax(ones(2), None), TypeError, "dim is a NoneType"),
        (lambda: rms_norm(ones()), ValueError, "no dimension"),
        (lambda: rms_norm(ones(2, 3), (3,)), TypeError, "weight is a tuple"),
        (lambda: rms_norm(ones(2, 3), ones(2)), ValueError, r"weight has shape \(2,\)"),
        (lambda: rms_norm(ones(2, 3), residual=ones(3)), ValueError, "residual has shape"),
        (lambda: rms_norm(ones(3), eps=-1), ValueError, "eps is -1"),
        (lambda: rms_norm(ones(3), eps=torch.nan), ValueError, "eps is nan"),
        (lambda: rms_norm(ones(3), eps=ones()), TypeError, "eps is a Tensor"),
        (lambda: rms_norm(ones(3), out_dtype=torch.int32), TypeError, "out_dtype is torch.int32"),
        (lambda: rms_norm(ones(3), out_dtype="fp8"), TypeError, "out_dtype is a str"),
        (lambda: rms_norm(ones(3, requires_grad=True), out_dtype=E4M3), RuntimeError, "8-bit"),
        (lambda: layer_norm(ones(3), ones(3), ones(1, 3)), ValueError, "bias has shape"),
        (lambda: layer_norm(ones(3), ones(3), ones(3).half()), TypeError, "pass one type"),
        (
            lambda: torch.ops.cutegemm.add_norm(ones(3), None, None, None, 0, True, None),
            ValueError,
            "does not fit",
        ),
        (lambda: rope(ones(2, 3, 4), ones(3, 4), ones(3, 4)), ValueError, "batch, heads"),
        (lambda: rope(ones(1, 2, 3, 4), ones(3, 4), ones(3, 2)), ValueError, "equal shapes"),
        (lambda: rope(ones(1, 2, 3, 4), *ones(2, 4)), ValueError, "each size x's or 1"),
        (lambda: rope(ones(1, 2, 3, 4), *ones(2, 2, 3, 4)), ValueError, "each size x's or 1"),
        (lambda: rope(ones(1, 2, 3, 4), *ones(2, 3, 3)), ValueError, "even number"),
        (lambda: rope(ones(1, 2, 3, 4), *ones(2, 3, 6)), ValueError, "cos has 6 columns"),
        (lambda: second_derivative(softmax), RuntimeError, "second derivatives"),
        (lambda: second_derivative(layer_norm), RuntimeError, "second derivatives"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_one_compiled_graph_serves_every_size():
    def layer(x, weight, cos, sin):
        x, summed = layer_norm(x, weight, weight, residual=x)
        heads = rms_norm(x, weight).unflatten(-1, (2, -1)).transpose(1, 2)
        return softmax(rope(heads, cos, sin)), summed

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, (batch, length, width) in {
        "default": (3, 5, 64),
        "fail_on_recompile": (4, 7, 96),
    }.items():
        shapes = (batch, length, width), (width,), *[(length, width // 4)] * 2
        inputs = [torch.randn(shape) for shape in shapes]
        wanted, grads = with_gradients(layer, inputs)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(with_gradients(compiled, inputs, grads)[0], wanted)
