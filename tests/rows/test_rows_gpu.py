"""The row kernels on the GPU: every way to hold a row, awkward inputs, and CUDA graphs."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import cutegemm
from cutegemm import layer_norm, rms_norm
from cutegemm.ops.define import definitions
from cutegemm.ops.norms import Norm
from cutegemm.runtime import workers
from cutegemm.runtime.cache import load_kernels
from cutegemm.runtime.local import local_device
from tests.rows.cases import (
    BF16,
    E4M3,
    FP16,
    FP32,
    NOISE,
    add_norm,
    assert_quantised_alike,
    assert_right,
    assert_rounded_once,
    maker,
    norm,
    norm_backward,
    rope,
    softmax,
    softmax_backward,
)

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("compiled_together")]
normal = maker("cuda")


def in_nan(x):
    """The same values, cut from a wider buffer of NaN."""
    wider = x.new_full((len(x) + 2, x.shape[1] + 16), torch.nan)
    return wider[1:-1, 8:-8].copy_(x)


WIDTHS = {
    softmax: (1, 8, 17, 128, 197, 768, 4096, 5120, 16384, 16392, 50257, 131072, 1_000_000),
    softmax_backward: (128, 4096, 50257),
    norm: (768, 4096, 4095),
    add_norm: (1, 8, 17, 128, 768, 4096, 8192, 8200, 50257, 131072),
    norm_backward: (17, 128, 768, 4096, 5120, 16384, 16392, 131072),
}
# Each is a function of one that makes random tensors.
ON_GPU = {
    **{
        f"{make.__name__}, {width}": lambda x, make=make, width=width: make(
            x(min(3001, 3 + 2**22 // width), width)
        )
        for make, widths in WIDTHS.items()
        for width in widths
    },
    "float32 parameters, backward": lambda x: norm_backward(x(3001, 776), parameters=FP32),
    "RMSNorm, backward": lambda x: norm_backward(x(700, 4096), centred=False),
    "a slice of heads": lambda x: add_norm(x(30, 3, 5, 72)[:, 1]),
    "many rounds of long rows": lambda x: norm_backward(x(70, 65544)),
    "float16, with float32 parameters": lambda x: norm(x(70, 1024, dtype=FP16), parameters=FP32),
    "float32 beside bfloat16": lambda x: norm(x(9, 40000), residual=x(9, 40000, dtype=FP32)),
    "bfloat16 beside float32": lambda x: norm(x(9, 40000, dtype=FP32), residual=x(9, 40000)),
    "a mean of 1000": lambda x: norm(x(70, 1024, dtype=FP16) + 1000, parameters=FP32),
    "a mean of 1000, backward": lambda x: norm_backward(x(70, 4096) + 1000),
    "logits near -60000": lambda x: softmax(x(70, 1024, dtype=FP32) - 60000),
    "masked logits": lambda x: softmax(x(9, 32768).masked_fill(x(1, 32768) > -2, -torch.inf)),
    "padded rows": lambda x: norm_backward(in_nan(x(70, 1000))),
    "one element into the storage": lambda x: add_norm(x(70 * 768 + 1)[1:].view(70, 768)),
    "every other column": lambda x: softmax(x(5, 40002)[:, ::2]),
    "a transposed matrix": lambda x: add_norm(x(300, 70).T),
    "the first dimension": lambda x: softmax(x(1000, 300), 0),
    "a gradient of stride 0": lambda x: norm_backward(x(70, 768), grad=x().expand(70, 768)),
    "a copy": lambda x: add_norm(x(2, 3, 4, 5, 16).permute(3, 2, 1, 0, 4)),
    "rope, packed": lambda x: rope(x(2, 30, 3, 5, 72)[:, :, 1].transpose(1, 2), 2, 30, 32),
    "rope, one token": lambda x: rope(x(16, 32, 1, 128), 16, 1, 128),
    "rope, wide heads": lambda x: rope(x(1, 7, 9, 4400), 9, 2208),
    "rope, interleaved": lambda x: rope(x(2, 7, 99, 256), 99, 64, dtype=FP32, interleaved=True),
    "rope, by head": lambda x: rope(x(2, 7, 99, 13), 1, 7, 99, 6, transposed=True),
    "rope, unaligned": lambda x: rope(x(2, 7, 99, 80), 99, 20, interleaved=True, transposed=True),
}


NARROW = [(rms_norm, E4M3, 4096), (layer_norm, torch.int8, 776), (rms_norm, torch.float8_e5m2, 17)]


@pytest.fixture(scope="module")
def compiled_together():
    """Starting a compiler costs as much as several kernels."""
    x = maker("meta")
    calls = [make(x) for make in ON_GPU.values()]
    for function, dtype, width in NARROW:
        for out_dtype in (None, dtype):
            calls.append(add_norm(x(11, width), function is layer_norm, out_dtype))
            calls[-1].bias = None
    calls += [Norm(x(512, n, dtype=FP32), None, None, None, 1e-5, True, None) for n in (17, 4096)]
    calls += [norm(x(8, 4096)), softmax_backward(x(32, 32768))]
    with mock.patch.object(workers, "MAX_WORKERS", 6):
        load_kernels({call.plan(local_device()).spec for call in calls})


@pytest.mark.parametrize("name", ON_GPU)
def test_a_call_is_right_and_repeats_its_bits(name):
    torch.manual_seed(0)
    call = ON_GPU[name](normal)
    arguments = tuple(getattr(call, field.name) for field in call.parameters())
    before = {name: x.clone() for name, x in call.tensors()}
    first = [out.clone() for out in definitions[call.name].call(arguments)]
    for spoiled in definitions[call.name].call(arguments):  # the next call gets the same memory
        spoiled.fill_(torch.nan)
    del spoiled
    outs = definitions[call.name].call(arguments)
    # A float32 mean near 1000 is off by up to 2⁻¹⁵, which is that much of a deviation of 1.
    assert_right(call, outs, 2**-15 if "mean of 1000" in name else NOISE)
    assert all(map(torch.equal, outs, first))
    assert all(torch.equal(x, before[name]) for name, x in call.tensors())


@pytest.mark.parametrize(("function", "dtype", "width"), NARROW)
def test_an_8_bit_result_has_the_bits_of_quantize(function, dtype, width):
    assert_quantised_alike(function, normal(11, width), normal(11, width), dtype)


def test_more_than_2_to_the_31_elements():
    x, weight = normal(2**19 + 8, 4096), normal(4096)
    tail, cos, sin = x[-8:].clone(), *normal(2, 1, 128)
    for call in (
        cutegemm.softmax,
        lambda x: layer_norm(x, weight, weight),
        lambda x: torch.ops.cutegemm.norm_backward_weight(x, weight, x, x, 0.1, False, None)[0],
        lambda x: cutegemm.rope(x.view(1, -1, 32, 128).transpose(1, 2), cos, sin).transpose(1, 2)[
            0
        ],
    ):
        assert torch.equal(call(x)[-8:], call(tail))


def test_one_row_of_more_than_2_to_the_31_elements():
    x = torch.full((2**31 + 8,), -torch.inf, dtype=BF16, device="cuda")
    x[5] = x[-1] = 3
    out = cutegemm.softmax(x)
    assert out[5] == out[-1] == 0.5 and out.max() == 0.5 and out[-8:-1].sum() == 0


@pytest.mark.parametrize("width", [17, 4096])
def test_a_mean_of_1000_in_float32_is_as_accurate_as_torch(width):
    x = normal(512, width, dtype=torch.float32) + 1000
    exact = F.layer_norm(x.double(), (width,))
    assert (layer_norm(x) - exact).norm() <= (F.layer_norm(x, (width,)) - exact).norm()


def test_softmax_treats_infinities_and_nan_as_torch_does():
    x = normal(5, 768)
    x[0], x[1, 3], x[2, 700], x[3] = -torch.inf, torch.inf, torch.nan, torch.finfo(BF16).min
    out, wanted = cutegemm.softmax(x), x.double().softmax(-1)
    assert torch.equal(out.isnan(), wanted.isnan())
    assert_rounded_once(out[3:], wanted[3:])


def test_a_chain_in_a_graph_on_a_side_stream_has_the_same_bits_a_hundred_times():
    """Each kernel starts while the one before it ends, and reads what that one writes."""

    def step(pause=lambda: None):
        leaves = out, summed, w = [each.detach().requires_grad_() for each in (x, x, weight)]
        for _ in range(3):
            out, summed = rms_norm(out, w, residual=summed)
            pause()
            out = cutegemm.softmax(out.view(-1, 32768)).view_as(x)
            pause()
        return out.detach(), *torch.autograd.grad((out, summed), leaves, (x, x))

    x, weight, graph = normal(512, 4096), normal(4096), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        outs = step()
    x.normal_()
    wanted = step(torch.cuda.synchronize)
    for _ in range(100):
        graph.replay()
        assert all(map(torch.equal, outs, wanted))
