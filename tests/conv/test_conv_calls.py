"""`conv1d` and `conv2d` as users call them, against torch's."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import cutegemm
from tests.conv.convolutions import LAYERS, integers

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def with_gradients(function, tensors, dtype):
    leaves = [x.detach().to(dtype).requires_grad_() for x in tensors]
    result = function(*leaves)
    seed = torch.randint(-1, 2, result.shape, generator=torch.Generator().manual_seed(0))
    return result, *torch.autograd.grad(result, leaves, seed.to(result))


def assert_exact(ours, theirs, *tensors):
    found = with_gradients(ours, tensors, tensors[0].dtype)
    for mine, exact in zip(found, with_gradients(theirs, tensors, torch.float64), strict=True):
        torch.testing.assert_close(mine, exact.to(mine.dtype), rtol=0, atol=0)


@devices
@pytest.mark.parametrize("name", LAYERS)
def test_awkward_layers_and_their_gradients(name, device):
    layer = LAYERS[name]
    tensors = *layer.tensors(device=device), integers(layer.filters, device=device)
    assert_exact(lambda *xs: cutegemm.conv2d(*xs, *layer[3:6]), layer.in_torch, *tensors)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(*[st.integers(1, 5)] * 3, *[st.integers(0, 6)] * 2), min_size=1, max_size=2)
)
def test_any_window(axes):
    taps, stride, dilation, padding, extra = zip(*axes, strict=True)
    sizes = [max(1, (n - 1) * d + 1 - 2 * p) + e for n, _, d, p, e in axes]
    ours, theirs = (getattr(x, f"conv{len(axes)}d") for x in (cutegemm, F))
    motion = {"stride": stride, "padding": padding, "dilation": dilation}
    tensors = integers(2, 3, *sizes), integers(4, 3, *taps)
    assert_exact(functools.partial(ours, **motion), functools.partial(theirs, **motion), *tensors)


@devices
@pytest.mark.parametrize("residual", [(2, 16, 9), (16, 1), (2, 16, 1), ()], ids=str)
def test_a_residual_broadcasts(residual, device):
    tensors = (integers(*shape, device=device) for shape in ((2, 24, 9), (16, 24, 3), residual))
    assert_exact(
        lambda x, w, r: cutegemm.conv1d(x, w, padding=1, activation="relu", residual=r),
        lambda x, w, r: (F.conv1d(x, w, padding=1) + r).relu(),
        *tensors,
    )


@devices
def test_an_activation_with_a_saved_input(device):
    tensors = [
        torch.randn(shape, device=device).bfloat16() / 4 for shape in ((32, 8, 8), (8, 32, 3, 3))
    ]
    found = with_gradients(
        functools.partial(cutegemm.conv2d, activation="silu"), tensors, torch.bfloat16
    )
    exact = with_gradients(lambda *xs: F.silu(F.conv2d(*xs)), tensors, torch.float64)
    for mine, theirs in zip(found, exact, strict=True):
        assert (mine - theirs).norm() < 2**-7 * theirs.norm()


def test_second_derivatives():
    def penalty(convolve):
        def of(x, weight):
            grads = torch.autograd.grad(
                convolve(x, weight, None, 2, 1).square().sum(), (x, weight), create_graph=True
            )
            return torch.cat([grad.flatten() for grad in grads])

        return of

    tensors = integers(1, 2, 4, 5).sign(), integers(2, 2, 3, 2).sign()
    assert_exact(penalty(cutegemm.conv2d), penalty(F.conv2d), *tensors)


@devices
def test_an_empty_batch(device):
    tensors = integers(0, 8, 5, 5, device=device), integers(4, 8, 3, 3, device=device)
    assert_exact(
        lambda *xs: cutegemm.conv2d(*xs, stride=2), lambda *xs: F.conv2d(*xs, stride=2), *tensors
    )


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"groups": 2}, ValueError, "grouped and depthwise"),
        (
            {"x": torch.ones(1, 8, 5, 5), "weight": torch.ones(4, 8, 3, 3)},
            TypeError,
            "x is torch.float32",
        ),
        ({"x": None}, TypeError, "x is a NoneType"),
        ({"x": integers(8, 5)}, ValueError, "takes 4 dimensions"),
        ({"x": integers(1, 7, 5, 5)}, ValueError, "same channels"),
        ({"dilation": 3}, ValueError, r"spans \(7, 7\)"),
        ({"stride": 0}, ValueError, "stride and dilation"),
        ({"stride": 1.5}, TypeError, "stride is 1.5"),
        ({"padding": (1, 1, 1)}, TypeError, "a tuple of 2"),
        ({"padding": -1}, ValueError, "negative"),
        ({"padding": 2**16}, ValueError, "pixels: cut the batch"),
        ({"padding": "same", "stride": 2}, ValueError, "with stride 1"),
        ({"bias": integers(5)}, ValueError, "each of the 4 filters"),
        ({"residual": integers(1, 4, 5, 5)}, ValueError, "does not broadcast"),
        ({"residual": torch.ones(3, 3)}, TypeError, "residual is torch.float32"),
        ({"activation": "tanh"}, ValueError, "unknown"),
    ],
)
def test_bad_input(changes, error, words):
    with pytest.raises(error, match=words):
        cutegemm.conv2d(**{"x": integers(1, 8, 5, 5), "weight": integers(4, 8, 3, 3)} | changes)


def test_channels_last_is_read_in_place_and_a_first_layer_is_not():
    for name, copies in (("3×3", []), ("cut", []), ("first layer", ["x", "weight"])):
        call, _ = LAYERS[name].forward()
        call.residual = None
        assert [field for field, source in call.sources().items() if source.stack] == copies


def test_a_strided_gradient_multiplies_no_zeros():
    x, weight = integers(1, 8, 33, 33).requires_grad_(), integers(8, 8, 4, 4)
    result = cutegemm.conv2d(x, weight, stride=4)
    with FlopCounterMode(display=False) as counter:
        result.sum().backward()
    assert counter.get_total_flops() == 2 * result.numel() * weight[0].numel()


def test_autocast_and_tracing_with_dynamic_sizes():
    weight = torch.randint(-2, 3, (8, 3, 3, 3)).float()
    layer = torch.compile(cutegemm.conv2d, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch.autocast("cpu", torch.float16):
        for size in (9, 12):
            x = integers(2, 3, size, size + 1).float()
            ours, theirs = (
                with_gradients(lambda *xs, f=f: f(*xs, stride=2), (x, weight), torch.float32)
                for f in (layer, F.conv2d)
            )
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@devices
@pytest.mark.parametrize("name", ["conv1d", "conv2d"])
def test_torchs_own_samples_pass_or_are_refused_by_name(name, device):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (x for x in op_db if x.name == f"nn.functional.{name}")
    passed = 0
    for sample in info.sample_inputs(device, torch.float16):
        tensors = [x.sign() for x in (sample.input, *sample.args) if x is not None]
        ours, theirs = (functools.partial(getattr(x, name), **sample.kwargs) for x in (cutegemm, F))
        if sample.kwargs.get("groups", 1) != 1:
            with pytest.raises(ValueError, match="grouped and depthwise"):
                ours(*tensors)
        else:
            assert_exact(ours, theirs, *tensors)
            passed += 1
    assert passed
