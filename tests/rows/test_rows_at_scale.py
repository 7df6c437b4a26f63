"""The row kernels on large tensors, in CUDA graphs, among other kernels, and on awkward values."""

import pytest
import torch
import torch.nn.functional as F

from cutegemm import layer_norm, rms_norm, rope, softmax
from tests.rows.cases import BF16, assert_rounded_once

pytestmark = pytest.mark.hopper


def normal(*shape, dtype=BF16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def test_more_than_2_to_the_31_elements():
    x, weight = normal(2**19 + 8, 4096), normal(4096)
    tail, cos, sin = x[-8:].clone(), *normal(2, 1, 128)
    for call in (
        softmax,
        lambda x: layer_norm(x, weight, weight),
        lambda x: torch.ops.cutegemm.norm_backward_weight(x, weight, x, x, 0.1, False, None)[0],
        lambda x: rope(x.view(1, -1, 32, 128).transpose(1, 2), cos, sin).transpose(1, 2)[0],
    ):
        assert torch.equal(call(x)[-8:], call(tail))


def test_one_row_of_more_than_2_to_the_31_elements():
    x = torch.full((2**31 + 8,), -torch.inf, dtype=BF16, device="cuda")
    x[5] = x[-1] = 3
    out = softmax(x)
    assert out[5] == out[-1] == 0.5 and out.max() == 0.5 and out[-8:-1].sum() == 0


@pytest.mark.parametrize("width", [17, 4096])
def test_a_mean_of_1000_in_float32_is_as_accurate_as_torch(width):
    x = normal(512, width, dtype=torch.float32) + 1000
    exact = F.layer_norm(x.double(), (width,))
    assert (layer_norm(x) - exact).norm() <= (F.layer_norm(x, (width,)) - exact).norm()


def test_softmax_treats_infinities_and_nan_as_torch_does():
    x = normal(5, 768)
    x[0], x[1, 3], x[2, 700], x[3] = -torch.inf, torch.inf, torch.nan, torch.finfo(BF16).min
    out, wanted = softmax(x), x.double().softmax(-1)
    assert torch.equal(out.isnan(), wanted.isnan())
    assert_rounded_once(out[3:], wanted[3:])


def test_a_chain_in_a_graph_on_a_side_stream_has_the_same_bits_a_hundred_times():
    """Each kernel starts while the one before it ends, and reads what that one writes."""

    def step(pause=lambda: None):
        leaves = out, summed, w = [each.detach().requires_grad_() for each in (x, x, weight)]
        for _ in range(3):
            out, summed = rms_norm(out, w, residual=summed)
            pause()
            out = softmax(out.view(-1, 32768)).view_as(x)
            pause()
        return out.detach(), *torch.autograd.grad(out, leaves, x)

    x, weight, graph = normal(256, 4096), normal(4096), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        outs = step()
    x.normal_()
    wanted = step(torch.cuda.synchronize)
    for _ in range(100):
        graph.replay()
        assert all(map(torch.equal, outs, wanted))
