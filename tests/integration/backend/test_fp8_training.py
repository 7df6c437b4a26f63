"""Training in FP8, through the backend and through swapped layers."""

import copy
import functools
import pickle
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

import cutegemm
from cutegemm.ops.quantize import quantize_in_torch
from cutegemm.ops.scales import dequantize
from tests.integration.backend.harness import Decoder, compiled, error, fused, notes, randn

K, N = 256, 392
E4M3 = torch.float8_e4m3fn
RECIPES = {"row": ("row", "row"), "block": ("1x128", "128x128")}
# Each of two results is rounded to bfloat16. Rounding an operand to e4m3 would err by 2.7%.
ROUNDING = 2**-8
KEEP_PRODUCTS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
)
CHECKPOINTS = {
    "full": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": KEEP_PRODUCTS},
    "reentrant": {"use_reentrant": True},
}
every_scaling = pytest.mark.parametrize("scaling", RECIPES)
both_ways_in = pytest.mark.parametrize("way", ["backend", "swapped"])


def in_fp8(model, way, scaling="row", **keywords):
    if way == "backend":
        return compiled(model, options={"fp8_training": scaling}, **keywords)
    cutegemm.swap_linears(model, fp8_training=scaling)
    return model if way == "swapped" else compiled(model, **keywords)


def step(model, x, grad=None):
    """The result, x's gradient, and those of the parameters that have one."""
    model.zero_grad()
    y = model(x := x.detach().requires_grad_())
    y.sum().backward() if grad is None else y.backward(grad)
    return [y.detach(), x.grad, *(p.grad for p in model.parameters() if p.requires_grad)]


def three_products(x, weight, grad, scaling):
    """In float64, from operands that are each rounded along that product's K."""

    def product(a, b, recipe_b):
        pairs = (a, RECIPES[scaling][0]), (b, recipe_b)
        a, b = (dequantize(*quantize_in_torch(t, E4M3, recipe)) for t, recipe in pairs)
        return a @ b.T

    recipe, weight_recipe = RECIPES[scaling]
    x, grad = x.flatten(0, -2), grad.flatten(0, -2)
    pairs = (x, weight, weight_recipe), (grad, weight.T, weight_recipe), (grad.T, x.T, recipe)
    return [product(*pair) for pair in pairs]


def assert_in_fp8(found, x, weight, bias, grad, scaling):
    y, grad_x, grad_weight = three_products(x, weight.detach().bfloat16(), grad, scaling)
    expected = y + bias, grad_x, grad_weight, grad.flatten(0, -2).double().sum(0)
    for i, (own, exact) in enumerate(zip(found, expected, strict=True)):
        assert error(own.reshape(exact.shape), exact) < ROUNDING, i


def calls(log):
    """Name the calls, less those of `quantize` that the transposing call's reference makes."""
    names = Counter(f"{name} {rest.get('both', '')}".strip() for name, _, rest in log)
    names["quantize"] -= names["quantize_transposed False"] + 2 * names["quantize_transposed True"]
    return sorted(names.elements())


def saved_by(model, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(x.requires_grad_())
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    return [t for t in saved if t.untyped_storage().data_ptr() not in weights]


@both_ways_in
@every_scaling
@pytest.mark.parametrize("conv1d", [False, True])
def test_all_three_products_are_in_fp8(way, scaling, conv1d, device):
    layer = (Conv1D(N, K) if conv1d else nn.Linear(K, N)).to(device, torch.bfloat16)
    x, grad = randn(3, 67, K, device=device), randn(3, 67, N, scale=1e-6, device=device)
    found = step(in_fp8(layer, way, scaling), x, grad)
    assert found[2].stride() == layer.weight.stride()
    found[2], weight = (t.T if conv1d else t for t in (found[2], layer.weight))
    assert_in_fp8(found, x, weight, layer.bias, grad, scaling)


@pytest.mark.parametrize("way", ["backend", "swapped", "swapped and compiled"])
def test_float32_weights_under_autocast_and_any_number_of_tokens(way, device):
    layer = nn.Linear(K, N, device=device)
    model = in_fp8(layer, way, "block", dynamic=True)
    for tokens in (150, 256, 391):
        x = randn(tokens, K, device=device)
        torch._dynamo.mark_static(x, 1)
        with torch.autocast(device, torch.bfloat16):
            y = model(x.requires_grad_())
        gradients = torch.autograd.grad(y.sum(), (x, *layer.parameters()))  # of stride 0
        assert [t.dtype for t in (y, *gradients)] == [torch.bfloat16] * 2 + [torch.float32] * 2
        assert_in_fp8([y, *gradients], x, layer.weight, layer.bias, torch.ones_like(y), "block")
    assert len(cutegemm.compile_report().graphs) == (way != "swapped")


class Checkpointed(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.blocks, self.settings = nn.ModuleList(Decoder(K, N) for _ in range(2)), settings

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if self.settings is None else checkpoint(block, x, **self.settings)
        return x


@pytest.mark.parametrize(
    ("way", "scaling", "policy"),
    [
        *(("swapped", scaling, policy) for scaling in RECIPES for policy in CHECKPOINTS),
        ("backend", "row", "full"),
        ("backend", "block", "selective"),
    ],
)
def test_checkpointing_with_a_row_of_zeros(way, scaling, policy, device):
    plain = Checkpointed(None).to(device, torch.bfloat16)
    checkpointed = copy.deepcopy(plain)
    checkpointed.settings = CHECKPOINTS[policy]
    x, grad = randn(140, K, device=device), randn(140, K, device=device)
    x[3] = x[:, 5] = grad[4] = grad[:, 6] = 0
    # Inductor keeps float32 between the steps that it joins, which checkpointing changes.
    with torch._inductor.config.patch(emulate_precision_casts=True):
        found, expected = (step(in_fp8(m, way, scaling), x, grad) for m in (checkpointed, plain))
    for i, (own, other) in enumerate(zip(found, expected, strict=True)):
        assert own.isfinite().all() and own.any(), i
        assert torch.equal(own, other), (i, error(own, other))


@pytest.mark.parametrize(
    ("policy", "bytes_a_token"), [("full", 4 * K), ("selective", 14 * K + 8 * N)]
)
def test_a_checkpoint_saves_no_copy_and_transposes_only_the_second_time(policy, bytes_a_token, log):
    model = in_fp8(Checkpointed(CHECKPOINTS[policy]).bfloat16(), "backend")
    saved = saved_by(model, randn(140, K))
    assert E4M3 not in {t.dtype for t in saved}
    assert sum(t.nbytes for t in saved) <= 140 * bytes_a_token
    assert set(calls(log)) == {"quantize", "scaled_gemm"}


@both_ways_in
def test_the_input_is_saved_in_8_bits_and_the_weight_is_not_copied(way, log):
    saved = saved_by(in_fp8(nn.Linear(K, N).bfloat16(), way), randn(160, K))
    assert sorted((t.numel(), t.itemsize) for t in saved) == [(K, 4), (160 * K, 1)]


@both_ways_in
def test_a_frozen_weight_needs_no_transposed_input(way, log):
    model = in_fp8(nn.Linear(K, N).bfloat16().requires_grad_(False), way)
    step(model, randn(160, K))
    steps = ["quantize"] * 3 + ["quantize_transposed False"] + ["scaled_gemm"] * 2
    assert [name for name in calls(log) if name != "fp8_linear"] == steps


def test_the_backend_quantises_each_matrix_in_one_call(log):
    sizes = {"hidden_size": K, "intermediate_size": N, "num_attention_heads": 4, "vocab_size": 300}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    model, tokens = model.bfloat16(), torch.randint(300, (2, 40))

    def gradients(run):
        return torch.autograd.grad(run(tokens, labels=tokens).loss, [*model.parameters()])

    pairs = zip(gradients(in_fp8(model, "backend")), gradients(model), strict=True)
    assert all(error(*pair) < 0.15 for pair in pairs)  # a dozen operands that each err by 2.7%
    names = calls(log)
    # Four inputs and seven gradients go both ways, and seven weights one way in each pass.
    counted = "quantize_transposed True", "quantize", "quantize_transposed False", "scaled_gemm"
    assert [*map(names.count, counted)] == [11, 7, 7, 21]
    assert (fused().count("scaled_gemm residual"), fused(True).count("scaled_gemm residual")) == (
        2,
        3,
    )
    assert "not in FP8: \"unquantized\" has '*lm_head'" in notes()


class Mixed(nn.Module):
    """Four products of one input, of which only the first is for FP8."""

    def __init__(self):
        super().__init__()
        self.wide, self.kept, self.narrow = nn.Linear(K, N), nn.Linear(K, N), nn.Linear(K, 16)

    def forward(self, x):
        return torch.cat([self.wide(x), self.kept(x), self.narrow(x), x @ x.sin().T], 1)


def test_the_backend_says_which_layers_stay_in_16_bits(log):
    model = compiled(Mixed().bfloat16(), options={"fp8_training": "row", "unquantized": ["kep*"]})
    step(model, randn(N, K))
    entries = cutegemm.compile_report().fused
    assert [x.layer for x in entries if x.call == "scaled_gemm"] == ["wide"] * 3
    reasons = {x.layer: x.note.partition("not in FP8: ")[2] for x in entries if not x.backward}
    assert reasons == {
        "wide": "",
        "kept": "\"unquantized\" has 'kep*'",
        "narrow": "it has under 256 features",
        "": "its second operand is computed in the graph",
    }


def test_a_swap_says_so_too_and_can_be_undone():
    model, x = Mixed().bfloat16(), randn(8, K)
    before, attributes = model(x), set(vars(model.wide))
    report = cutegemm.swap_linears(model, fp8_training="block", unquantized=["kep*"])
    assert [*report.not_in_fp8] == ["kept", "narrow"]
    assert "narrow is not in FP8: it has under 256 features" in str(report)
    after = model(x)
    assert error(after[:, N:], before[:, N:]) < ROUNDING < error(after[:, :N], before[:, :N])
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), after)
    for undo in (cutegemm.swap_linears, cutegemm.restore_linears):
        undo(twin := copy.deepcopy(model))
        assert error(twin(x), before) < ROUNDING and set(vars(twin.wide)) == attributes


@both_ways_in
def test_with_no_gradient_the_result_is_the_same(way, device):
    model = in_fp8(nn.Linear(K, N).to(device, torch.bfloat16), way)
    expected = model(x := randn(40, K, device=device))
    with torch.no_grad():
        assert torch.equal(model(x), expected)


@every_scaling
@pytest.mark.parametrize("shape", [(0, K), (2, 0, K), (K,)])
def test_no_tokens_and_one(shape, scaling, device):
    layer = nn.Linear(K, N).to(device, torch.bfloat16)
    x = randn(*shape, device=device)
    expected = step(copy.deepcopy(layer), x)
    for own, other in zip(step(in_fp8(layer, "swapped", scaling), x), expected, strict=True):
        assert own.shape == other.shape and (own - other).norm() <= 0.08 * other.norm()


def test_a_swapped_layer_counts_its_flops_and_has_no_second_derivative():
    layer, x = in_fp8(nn.Linear(K, N).bfloat16(), "swapped"), randn(8, K).requires_grad_()
    with FlopCounterMode(display=False) as counter:
        step(layer, x)
    assert counter.get_total_flops() == 3 * 2 * 8 * K * N
    with pytest.raises(RuntimeError, match="no second derivative in FP8"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)


def test_bad_settings_are_refused_before_anything_changes():
    layer = nn.Linear(K, N).bfloat16()
    with pytest.raises(ValueError, match='fp8_training is True: pass "row", "block"'):
        cutegemm.swap_linears(layer, fp8_training=True)
    with pytest.raises(TypeError, match="unquantized is 'head': pass a list"):
        cutegemm.swap_linears(layer, fp8_training="row", unquantized="head")
    assert type(layer) is nn.Linear
    for options, words in [
        ({"fp8_training": "tensor"}, "\"fp8_training\" is 'tensor'"),
        ({"fp8_training": "row", "quantize": "fp8"}, "are both given"),
    ]:
        with pytest.raises(Exception, match=words):
            compiled(F.relu, options=options)(randn(2))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_swapped_layers_result_may_be_written_in_place(autocast):
    layer, x = in_fp8(nn.Linear(K, N).bfloat16(), "swapped"), randn(2, 8, K)
    with torch.autocast("cpu", torch.bfloat16, autocast):
        found, expected = (step(nn.Sequential(layer, nn.ReLU(each)), x) for each in (True, False))
    assert all(map(torch.equal, found, expected))


def test_a_swapped_layer_can_be_quantised_for_serving():
    layer, x = nn.Linear(K, N).bfloat16(), randn(8, K)
    models = [nn.Sequential(each) for each in (layer, in_fp8(copy.deepcopy(layer), "swapped"))]
    for model in models:
        cutegemm.quantize_weights(model, "int8")
    assert torch.equal(models[0](x), models[1](x))
