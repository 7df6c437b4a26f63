"""A layer of experts and its kernels, against a loop over the experts."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.flop_counter import FlopCounterMode

import cutegemm
import cutegemm.transformers
from cutegemm.bench.choices import runner
from cutegemm.kernels.gemm.config import KernelConfig
from cutegemm.kernels.gemm.plan import Choice
from cutegemm.kernels.gemm.planner.ranking import rank
from cutegemm.lab.library import emulate_plain, emulate_product, small_gpu
from cutegemm.ops.experts import Experts
from cutegemm.ops.gathered_gate import GatheredGate
from cutegemm.ops.routing import Combine, Route
from cutegemm.ops.sketch import Sketch, list_kernels
from cutegemm.runtime.cache import fetch_kernels
from cutegemm.runtime.compiler import compile_kernels
from cutegemm.runtime.local import local_device
from tests.integration.logged import logged_calls

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])


def integers(*shape, device):
    return torch.randint(-2, 3, shape).to(device, torch.bfloat16)


def assert_kernel_is_exact(call):
    if next(call.tensors())[1].is_cuda:
        found = [output.empty(call.arguments()[0]).fill_(-1) for output in call.outputs()]
        call.run(call.launcher(call.plan(local_device())), found, 0)
    else:
        found, _ = emulate_plain(call, *compile_kernels(call.kernels(None)))
    for ours, exact in zip(found, call.reference(), strict=True):
        assert torch.equal(ours, exact.to(ours.dtype))


@devices
def test_routing_is_a_stable_sort(device):
    indices = torch.randint(-1, 5, (1500, 3), device=device)
    indices[indices == 2], indices[7, 0] = 1, 2**32
    assert_kernel_is_exact(Route(indices, 4))


@devices
def test_combining(device):
    places = torch.randperm(27, device=device).int().view(3, 9)
    weights = integers(3, 9, device=device).float()
    assert_kernel_is_exact(Combine(integers(27, 1032, device=device), places, weights))


def gathered(device, tokens=90, width=200, hidden=72):
    ends, _, rows, _ = Route(torch.randint(5, (tokens, 3)).clamp(min=1), 4).reference()
    weights = integers(4, 2 * hidden, width, device=device).chunk(2, 1)
    indices = (x.to(device, torch.int32) for x in (rows, ends))
    return GatheredGate(integers(tokens, width, device=device), *weights, *indices, "relu", True)


def test_gathering_in_the_emulator():
    call = gathered("cpu")
    plan = call.plan(small_gpu(2), Choice(KernelConfig(128, 128, 6)))
    found, _ = emulate_product(call, plan, *compile_kernels([plan.spec.kernel]))
    assert all(map(torch.equal, found, map(torch.Tensor.bfloat16, call.reference())))


@pytest.mark.hopper
def test_gathering_by_every_plan():
    call, device = gathered("cuda", 700, 1100 - 4, 200), local_device()
    choices = [each.choice for each in rank(call.plan(device).problem, device)]
    fetch_kernels({call.plan(device, choice).spec.kernel for choice in choices})
    for choice in choices:
        run = runner(call, choice)
        for spoilt in run(call):
            spoilt.fill_(torch.nan)  # the next call gets the same memory
        assert all(map(torch.equal, run(call), map(torch.Tensor.bfloat16, call.reference()))), (
            choice
        )


def one_by_one(x, gate_up, down, indices, weights):
    total = 0
    for expert in range(len(down)):
        gate, up = (x @ gate_up[expert].T).chunk(2, -1)
        share = (weights * (indices == expert)).sum(-1, keepdim=True)
        total = total + share * ((F.silu(gate) * up) @ down[expert].T)
    return total


def layer(tokens, width, hidden, device="cpu", count=6):
    shapes = (*tokens, width), (count, 2 * hidden, width), (count, width, hidden)
    x, gate_up, down = (torch.randn(shape, device=device).bfloat16() for shape in shapes)
    indices = torch.randint(-1, count + 1, (*tokens, 3), device=device)
    indices[indices == 2] = 1  # so that an expert is idle
    return (
        x,
        gate_up / width**0.5,
        down / hidden**0.5,
        indices,
        torch.rand(indices.shape, device=device),
    )


def with_gradients(function, tensors, wide=False):
    tensors = [
        (x.double() if wide else x).detach().requires_grad_() if x.is_floating_point() else x
        for x in tensors
    ]
    result = function(*tensors)
    seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    return result, *torch.autograd.grad(
        result, [x for x in tensors if x.requires_grad], seed.to(result)
    )


@devices
@pytest.mark.parametrize(("tokens", "width", "hidden"), [((2, 150), 136, 72), ((3,), 40, 13)])
def test_results_and_gradients(tokens, width, hidden, device):
    tensors = layer(tokens, width, hidden, device)
    found = with_gradients(cutegemm.experts, tensors)
    for ours, exact in zip(found, with_gradients(one_by_one, tensors, wide=True), strict=True):
        assert (ours - exact).norm() < 2**-7 * exact.norm()  # four roundings, of 2⁻⁹ each
    assert not found[2][2].any() and not found[3][2].any()
    assert all(map(torch.equal, found, with_gradients(cutegemm.experts, tensors)))


@devices
def test_no_tokens(device):
    result, _, of_gate_up, *_ = with_gradients(cutegemm.experts, layer((0,), 16, 8, device))
    assert result.shape == (0, 16) and not of_gate_up.any()


def test_inference_saves_nothing():
    x, gate_up, *rest = layer((4,), 16, 8)
    with torch.no_grad(), logged_calls() as log:
        cutegemm.experts(x, gate_up.requires_grad_(), *rest)
    assert log[0][0] == "experts"


def test_every_steps_kernel_is_listed_ahead():
    sketch = Sketch.of(Experts(*layer((4,), 64, 32)))
    names = sorted(type(spec).__name__ for spec in list_kernels([sketch], local_device()))
    assert names == ["CombineSpec", "KernelSpec", "KernelSpec", "RouteSpec"]


@devices
def test_under_autocast_and_a_dispatch_mode(device):
    x, *rest = layer((4,), 64, 32, device)
    with torch.autocast(device, torch.bfloat16), FlopCounterMode(display=False) as counter:
        found = cutegemm.experts(x.float(), *rest)
    assert torch.equal(found, cutegemm.experts(x, *rest))
    assert counter.get_total_flops() == 6 * 4 * 3 * 64 * 32


@pytest.mark.hopper
def test_a_graph_replays_with_other_choices():
    tensors, graph = layer((16,), 136, 72, "cuda"), torch.cuda.CUDAGraph()
    cutegemm.experts(*tensors)
    with torch.cuda.graph(graph):
        result = cutegemm.experts(*tensors)
    tensors[3].random_(6)
    graph.replay()
    assert torch.equal(result, cutegemm.experts(*tensors))


@pytest.mark.parametrize(
    ("position", "change", "error", "words"),
    [
        (0, torch.Tensor.float, TypeError, "all in bfloat16"),
        (1, lambda x: x[:, 1:], ValueError, r"pass \(..., H\)"),
        (3, torch.Tensor.float, TypeError, "int32 or int64"),
        (3, lambda x: x[1:], ValueError, "same number of choices"),
        (4, torch.Tensor.double, TypeError, "weights is torch.float64"),
        (4, torch.Tensor.tolist, TypeError, "weights is a list"),
    ],
)
def test_bad_input(position, change, error, words):
    tensors = list(layer((4,), 16, 8))
    tensors[position] = change(tensors[position])
    with pytest.raises(error, match=words):
        cutegemm.experts(*tensors)


def test_a_width_that_is_no_multiple_of_8_is_refused():
    with pytest.raises(ValueError, match="multiple of 8"):
        cutegemm.experts(*layer((4,), 20, 8))


def small_qwen(implementation, device, **changes):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "moe_intermediate_size": 32,
        "num_attention_heads": 2,
        "vocab_size": 50,
    }
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=1,
        num_key_value_heads=1,
        num_experts=8,
        num_experts_per_tok=2,
        **sizes,
        **changes,
    )
    model = transformers.AutoModel.from_config(config, experts_implementation=implementation)
    return model.layers[0].mlp.to(device, torch.bfloat16)


@devices
@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh", "mish"])
def test_through_transformers_and_a_tracer(activation, device):
    x = torch.randn(2, 20, 64, device=device).bfloat16()
    ours, theirs = (
        small_qwen(name, device, hidden_act=activation) for name in ("cutegemm", "eager")
    )
    traced = torch.compile(ours, backend="aot_eager", fullgraph=True)
    torch.compiler.reset()
    with logged_calls() as log:
        found = with_gradients(traced, [x])
    is_ours = any(name == "experts_keeping" for name, *_ in log)
    assert is_ours == (activation != "mish")
    for mine, expected in zip(found, with_gradients(theirs, [x]), strict=True):
        assert (mine - expected).float().norm() < 2**-6 * expected.float().norm()
