"""Quantised layers under torch.compile."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import cutegemm
from cutegemm import QuantizedWeight, compile_report, quantize_weights
from tests.integration.backend.harness import Decoder, compiled, error, fused, notes, randn


def dequantized(model):
    """The same model in float32, with the values that the quantised weights stand for."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(getattr(layer, "weight", None), QuantizedWeight):
            layer.weight = nn.Parameter(layer.weight.dequantize(), requires_grad=False)
    return model.float()


def check(model, x, run=None, training=False):
    """The result, and x's gradient, must be within 1.5 times eager's error against float32."""

    def results(function, x):
        with torch.set_grad_enabled(training):
            y = function(x := x.detach().requires_grad_(training))
        return [y, *torch.autograd.grad(y, x, y.detach())] if training else [y]

    exact, eager = results(dequantized(model), x.float()), results(model, x)
    run = compiled(model) if run is None else run
    for ours, expected, reference in zip(results(run, x), eager, exact, strict=True):
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
        assert error(ours, reference) <= 1.5 * error(expected, reference) < 0.05


def quantized(model, format="int4", device="cpu"):
    quantize_weights(model.to(device, torch.bfloat16).eval(), format)
    return model.requires_grad_(False)


class Layers(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(inputs_embeds=x, use_cache=False)[0]


def test_a_llama_decodes_with_six_products_a_layer_and_norms_between_them(device):
    config = transformers.LlamaConfig(
        hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2
    )
    config.vocab_size = 8
    model = quantized(Layers(transformers.LlamaModel(config)), device=device)
    check(model, randn(2, 1, 128, device=device))
    layer = [*["packed_linear"] * 3, "packed_linear residual"]
    layer += ["norm", "packed_linear silu", "packed_linear residual"]
    assert [x for x in fused() if x.startswith(("packed", "norm", "gemm"))] == [
        *layer,
        "norm",
        *layer,
    ]
    assert "unpack" not in compile_report().graphs[0].stages["fused"]
    assert "in one call with up_proj" in str(compile_report())


def test_conv1d_gets_its_bias_and_activation_with_dynamic_sizes(log):
    block = transformers.models.gpt2.modeling_gpt2.GPT2MLP(96, transformers.GPT2Config(n_embd=32))
    run = compiled(quantized(block, "fp8"), dynamic=True)
    check(block, randn(3, 5, 32), run)
    check(block, randn(4, 7, 32), run)
    assert fused() == ["packed_linear gelu_tanh bias", "packed_linear bias"]
    assert "unpack" not in compile_report().graphs[0].stages["fused"]


class Halves(nn.Linear):
    def forward(self, x):
        gate, up = F.linear(x, self.weight, self.bias).chunk(2, -1)
        return F.silu(gate) * up


@pytest.mark.parametrize(("rows", "call"), [(128, "silu bias up's bias"), (96, "bias")])
def test_the_halves_of_a_weight_are_gated_if_they_meet_between_bands(log, rows, call):
    layer = Halves(32, rows).bfloat16()
    layer.weight = nn.Parameter(QuantizedWeight.from_float(layer.weight), requires_grad=False)
    check(layer, randn(3, 5, 32).transpose(0, 1))
    assert fused() == [f"packed_linear {call}"]


def test_a_pair_in_two_formats_is_two_calls(log):
    model = Decoder().bfloat16()
    quantize_weights(model, "int8", skip="up")
    check(quantized(model, "nf4"), randn(5, 32))
    assert len(fused()) == 5


def test_training_saves_no_unpacked_weight(log):
    run = compiled(model := quantized(Decoder()))
    check(model, x := randn(5, 32), run, training=True)
    assert "silu is not fused: its gradient needs the product" in notes()
    log.clear()
    y = run(x.requires_grad_())
    assert [name for name, *_ in log] == ["packed_linear", "unpack"] * 5  # as its reference does
    log.clear()
    y.sum().backward()
    assert [name for name, *_ in log].count("unpack") == 5


def test_the_librarys_own_calls_compile_and_are_listed(log):
    gate, up = (QuantizedWeight.from_float(randn(48, 32)) for _ in range(2))

    def both(x):
        return cutegemm.gated_linear(x, gate, up), x @ up.T

    x = randn(5, 32)
    torch.testing.assert_close(compiled(both)(x), both(x), rtol=0, atol=0)
    assert fused() == ["packed_linear silu", "packed_linear"]


def test_a_float32_model_compiles_under_autocast(log):
    quantize_weights(model := Decoder(), "int4", dtype=torch.float16)
    x = torch.randn(5, 32)
    exact = dequantized(model)(x)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert error(compiled(model)(x), exact) <= 1.5 * error(model(x), exact) < 0.02


@pytest.mark.parametrize("activation", [nn.Identity(), nn.ReLU()])
def test_a_float32_residual_is_not_rounded(log, activation):
    model = quantized(nn.Sequential(nn.Linear(32, 32), activation))
    x, residual = randn(5, 32), 1000 * torch.randn(5, 32)
    result = compiled(lambda: model(x) + residual)()
    torch.testing.assert_close(result, model(x) + residual, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_other_backends_take_reordered_columns_and_see_a_write(backend):
    def weight():
        codes, groups = torch.randint(16, (48, 32)), torch.randperm(32) // 16
        return QuantizedWeight.from_codes(codes, randn(48, 2), column_groups=groups)

    layer = nn.Linear(32, 48).bfloat16()
    layer.weight = nn.Parameter(weight(), requires_grad=False)
    run = torch.compile(layer, backend=backend, fullgraph=True)
    check(layer, randn(5, 32), run, training=True)
    layer.weight.copy_(weight())
    check(layer, randn(5, 32), run, training=True)
    assert layer.half()(randn(5, 32).half()).dtype == torch.half


def test_inductor_compiles_a_quantised_layer():
    model = quantized(nn.Linear(32, 48))
    check(model, randn(5, 32), torch.compile(model, fullgraph=True))
