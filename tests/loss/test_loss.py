"""`linear_cross_entropy` against torch in float64: on the CPU's references, and on the GPU."""

import math

import pytest
import torch
import torch.nn.functional as F

from cutegemm import linear_cross_entropy
from cutegemm.lab.library import emulate_plain, emulate_product, small_gpu
from cutegemm.ops import cross_entropy
from cutegemm.ops.chained_gemm import ChainedGemm
from cutegemm.ops.token_losses import TokenLosses
from cutegemm.runtime.compiler import compile_kernels

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
reductions = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


@pytest.fixture(params=["whole", "chunks"])
def either_way(request, monkeypatch):
    if request.param == "chunks":
        monkeypatch.setattr(cross_entropy, "CHUNK_BYTES", 1)


def head(tokens=600, vocabulary=1001, width=40, dtype=torch.bfloat16, device="cpu", gain=1.0):
    torch.manual_seed(0)
    x = torch.randn(tokens, width, device=device)
    weight = torch.randn(vocabulary, width, device=device) * gain / math.sqrt(width)
    target = torch.randint(vocabulary, (tokens,), device=device)
    target[::7] = -100
    return x.to(dtype), weight.to(dtype), torch.randn(vocabulary, device=device).to(dtype), target


def in_torch(x, weight, target, bias=None, softcap=None, **settings):
    logits = F.linear(x, weight, bias)
    logits = logits if logits.dtype == torch.float64 else logits.float()
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    return F.cross_entropy(logits, target, **settings)


def with_gradients(function, x, weight, bias, target, scale=1.0, **settings):
    leaves = [each.detach().requires_grad_() for each in (x, weight, bias) if each is not None]
    loss = function(*leaves[:2], target, bias=leaves[2] if len(leaves) > 2 else None, **settings)
    seed = scale * torch.linspace(0.7, -3, loss.numel(), device=x.device).view(loss.shape)
    return [loss.detach(), *torch.autograd.grad(loss, leaves, seed.to(loss))]


def assert_as_exact_as_torch(*operands, function=linear_cross_entropy, **settings):
    wide = (x.double() if x is not None and x.is_floating_point() else x for x in operands)
    exact = with_gradients(in_torch, *wide, **settings)
    eager, ours = (with_gradients(f, *operands, **settings) for f in (in_torch, function))
    for i, (found, expected, true) in enumerate(zip(ours, eager, exact, strict=True)):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        float32_noise = 1e-6 * true.norm()  # torch's roundings of the logits may cancel in a sum
        assert (found - true).norm() <= 1.5 * (expected - true).norm() + float32_noise, i


@devices
@reductions
@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    "more", [{}, {"label_smoothing": 0.1, "softcap": 2.5}], ids=["plain", "all"]
)
def test_losses_and_gradients(device, reduction, more):
    x, weight, bias, target = head(device=device)
    assert_as_exact_as_torch(x, weight, bias if more else None, target, reduction=reduction, **more)


@devices
@pytest.mark.parametrize("vocabulary", [1, 2, 64, 65, 50257])
def test_any_vocabulary(device, vocabulary):
    x, weight, _, target = head(70, vocabulary, 24, device=device)
    assert_as_exact_as_torch(x, weight, None, target, reduction="none")


@devices
def test_large_logits_and_confident_tokens(device):
    x, weight, _, _ = head(device=device, gain=40.0)
    best = F.linear(x.float(), weight.float()).argmax(1)
    losses = linear_cross_entropy(x, weight, best, reduction="none")
    assert (losses >= 0).all()
    for target in (best, best.roll(1)):
        assert_as_exact_as_torch(x, weight, None, target, reduction="none")


@devices
def test_a_bias_that_rules_classes_out(device):
    x, weight, bias, target = head(device=device)
    bias[100:300] = -math.inf
    assert_as_exact_as_torch(x, weight, bias, target.where(target < 100, 0), reduction="none")


@devices
@pytest.mark.usefixtures("either_way")
def test_float16_under_a_loss_scale(device):
    x, weight, _, target = head(dtype=torch.float16, device=device)
    assert_as_exact_as_torch(x, weight, None, target, scale=2.0**16)


@devices
@reductions
@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("tokens", [0, 300])
def test_with_no_target_it_is_as_torch(device, reduction, tokens):
    x, weight, _, target = head(tokens, device=device)
    operands = x, weight, None, torch.full_like(target, 5)
    ours, theirs = (
        with_gradients(f, *operands, ignore_index=5, reduction=reduction)
        for f in (linear_cross_entropy, in_torch)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@devices
def test_many_chunks_are_summed_in_float32(device, monkeypatch):
    """In bfloat16 a sum of 40 equal parts would err ten times as much as one rounding."""
    monkeypatch.setattr(cross_entropy, "CHUNK_BYTES", 1)
    x, weight, _, target = head(256, 72, device=device)
    once = with_gradients(linear_cross_entropy, x, weight, None, target)[2]
    repeated = with_gradients(
        linear_cross_entropy, x.repeat(40, 1), weight, None, target.repeat(40)
    )
    assert (repeated[2] - once).float().norm() <= 2**-8 * once.float().norm()


@devices
@pytest.mark.usefixtures("either_way")
def test_strided_operands_a_frozen_weight_and_two_backward_passes(device):
    x, weight, _, target = head(device=device)
    expected = with_gradients(linear_cross_entropy, x, weight, None, target)[1] / 0.7
    x = x.T.contiguous().T.unflatten(0, (3, 200)).requires_grad_()
    strided = target.repeat_interleave(2)[::2].view(3, 200)
    loss = linear_cross_entropy(x, weight.T.contiguous().T, strided)
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert (first.flatten(0, 1) - expected).float().norm() <= 2**-7 * expected.float().norm()


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_compiles_with_dynamic_sizes(reduction):
    torch.compiler.reset()
    function = torch.compile(
        linear_cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True
    )
    assert_as_exact_as_torch(*head(), function=function, reduction=reduction)


def test_autocast_lowers_the_operands():
    x, weight, bias, target = head()
    with torch.autocast("cpu", torch.bfloat16):
        found = linear_cross_entropy(x.float(), weight.float(), target, bias=bias.float())
    assert torch.equal(found, linear_cross_entropy(x, weight, target, bias=bias))


@pytest.mark.usefixtures("either_way")
@reductions
def test_a_second_derivative_is_refused(reduction):
    x, weight, _, target = head()
    loss = linear_cross_entropy(x.requires_grad_(), weight, target, reduction=reduction)
    (grad,) = torch.autograd.grad(loss.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.float().square().sum().backward()


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"reduction": "max"}, ValueError, "reduction is 'max'"),
        ({"target": torch.zeros(599).long()}, ValueError, r"target \(599,\)"),
        ({"target": torch.zeros(600)}, TypeError, "target is torch.float32"),
        ({"target": [1]}, TypeError, "target is a list"),
        ({"x": torch.zeros(600, 40)}, TypeError, "x is torch.float32"),
        ({"x": torch.zeros(600, 41).bfloat16()}, ValueError, "disagree on K"),
        ({"weight": torch.zeros(0, 40).bfloat16()}, ValueError, "no rows"),
        ({"bias": torch.zeros(7)}, ValueError, r"of shape \(1001,\)"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index is 0.5"),
    ],
)
def test_bad_input(changes, error, words):
    x, weight, _, target = head()
    with pytest.raises(error, match=words):
        linear_cross_entropy(**{"x": x, "weight": weight, "target": target} | changes)


@pytest.mark.hopper
def test_a_target_that_is_no_class_makes_only_its_own_loss_nan():
    x, weight, _, target = head(device="cuda")
    target[1], target[2], target[3] = 1001, -1, 2**40
    losses = linear_cross_entropy(x, weight, target, reduction="none")
    assert losses.isnan().nonzero().flatten().tolist() == [1, 2, 3]


@pytest.mark.hopper
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_memory_stops_growing_with_the_tokens(reduction):
    peaks = []
    for tokens in (16384, 65536):
        x, weight, _, target = head(tokens, 50257, 64, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        found = with_gradients(linear_cross_entropy, x, weight, None, target, reduction=reduction)
        peaks.append(torch.cuda.max_memory_allocated() - before)
        assert all(each.isfinite().all() for each in found)
    assert max(peaks) < 1.25 * cross_entropy.CHUNK_BYTES


@pytest.mark.hopper
def test_a_graph_replays_with_new_targets_and_the_same_bits():
    x, weight, bias, target = head(device="cuda")
    with_gradients(linear_cross_entropy, x, weight, bias, target)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = with_gradients(linear_cross_entropy, x, weight, bias, target)
    target.copy_(target.roll(3))
    graph.replay()
    assert all(
        map(torch.equal, captured, with_gradients(linear_cross_entropy, x, weight, bias, target))
    )


def test_the_kernels_in_the_emulator():
    x, weight, bias, target = head(9, 4301, 72, gain=3.0)
    bias[64:128], target[1] = -math.inf, F.linear(x[1], weight, bias).argmax()
    target = target.where((target < 64) | (target >= 128), 0)
    product = ChainedGemm(x, weight.T, None, "x + t0", "log-sum-exp", bias)
    plan = product.plan(small_gpu(4))
    rest = x, weight, bias, target, -100, 0.0, 0.0, True
    expected = TokenLosses(torch.empty(9, 4301), None, *rest)
    binaries = compile_kernels([plan.spec.kernel, expected.plan(None).spec])
    assert not any(each.machine_code()[0].spills for each in binaries)

    outs, _ = emulate_product(product, plan, binaries[0])
    stored, (logits, partials) = outs[0][:, :4301], product.reference()
    torch.testing.assert_close([stored, outs[1]], [logits[:, :4301].bfloat16(), partials])
    (losses,), _ = emulate_plain(TokenLosses(*outs, *rest), binaries[1])
    torch.testing.assert_close(losses, expected.reference()[0])
    errors = (stored - expected.logits).norm(dim=1)
    assert (errors <= 2**-8 * expected.logits.norm(dim=1)).all()
