"""quantize_weights, and what is done with a model afterwards."""

import copy
import runpy
import weakref
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

import cutegemm
from cutegemm import QuantizedWeight, quantize_weights
from tests.integration.backend.harness import Decoder, error, randn
from tests.quantized.test_quantized_backend import dequantized

TOKENS = torch.tensor([[1, 5, 2, 7]])


def gpt2():
    ends = {"bos_token_id": 0, "eos_token_id": None}
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=8, **ends)
    return transformers.GPT2LMHeadModel(config).bfloat16().eval()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
@pytest.mark.parametrize("swapped", [False, True])
def test_a_model_is_quantised_in_place_and_generates(swapped, where):
    model, tokens = gpt2().to(where), TOKENS.to(where)
    if swapped:
        cutegemm.swap_linears(model)
    original = weakref.ref(model.transformer.h[0].mlp.c_fc.weight)
    report = quantize_weights(model, "int4")
    assert len(report.quantized) == 4 and report.left == {"lm_head": "skip has '*lm_head'"}
    assert original() is None and str(report).startswith("4 of 5 linear layers")
    cutegemm.restore_linears(wide := dequantized(model))
    with torch.inference_mode():  # a dozen roundings lie between the tokens and the logits
        assert error(model(tokens).logits, wide(tokens).logits) < 4 * 2**-8
    assert model.generate(tokens, max_new_tokens=2).shape == (1, 6)


def test_the_report_counts_bytes_and_says_why_a_layer_is_left():
    model = nn.ModuleDict({"large": nn.Linear(512, 128), "attention": nn.MultiheadAttention(8, 1)})
    model.update({"gpt2": gpt2(), "meta": nn.Linear(8, 8, device="meta")})
    model.bfloat16()["wide"] = nn.Linear(8, 8)
    report = quantize_weights(model, "int4", zeros=False, skip=["*.h.*"])
    assert (report.bytes_before, report.bytes_after) == (2**17, 2**15 + 2**10)
    reasons = {"gpt2.lm_head": "tied", "meta": "not in memory", "wide": "float32"}
    for name, reason in (reasons | {"attention.out_proj": "something else"}).items():
        assert reason in report.left[name]
    assert "already" in quantize_weights(model, "fp8").left["large"]


def test_a_refusal_changes_nothing():
    model = Decoder().bfloat16()
    model.down.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"down\.weight has a NaN"):
        quantize_weights(model, "int4")
    with pytest.raises(ValueError, match="no zero points"):
        quantize_weights(model, "fp8", zeros=True, skip="down")
    assert not any(isinstance(x, QuantizedWeight) for x in model.parameters())


def test_a_model_is_saved_and_loaded_into_a_new_one(tmp_path):
    quantize_weights(model := gpt2(), "nf4")
    cutegemm.save_weights(model.state_dict(), tmp_path / "file")
    new = gpt2().requires_grad_(False)
    new.load_state_dict(cutegemm.load_weights(tmp_path / "file"), assign=True)
    assert new(TOKENS).logits.equal(model(TOKENS).logits)
    with pytest.raises(RuntimeError, match="save_weights"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def test_lora_trains_on_top_and_is_not_merged(where):
    quantize_weights(base := Decoder().to(where, torch.bfloat16), "int4")
    config = peft.LoraConfig(target_modules=["q", "down"], init_lora_weights=False)
    model, x = peft.get_peft_model(base, config), randn(64, 32, device=where)
    wide, before = dequantized(model), copy.deepcopy(base.q.weight)
    for each, inputs in ((model, x), (wide, x.float())):
        each(inputs).float().square().sum().backward()
    pairs = zip(model.parameters(), wide.parameters(), strict=True)
    errors = [error(ours.grad, exact.grad) for ours, exact in pairs if ours.requires_grad]
    assert len(errors) == 4 and max(errors) < 8 * 2**-8  # forty roundings, there and back
    for safe in (False, True):
        with pytest.raises(RuntimeError, match="QuantizedWeight"):
            model.merge_and_unload(safe_merge=safe)
    assert base.q.weight.dequantize().equal(before.dequantize())


def test_the_example_measures_the_models_own_perplexity(capsys):
    model, example = gpt2(), runpy.run_path(Path(__file__).parents[2] / "examples/perplexity.py")
    expected = model(TOKENS, labels=TOKENS).loss.exp().item()
    example["report"](model, TOKENS)
    first, *others = capsys.readouterr().out.splitlines()
    assert float(first.split()[-1]) == pytest.approx(expected, abs=0.02) and len(others) == 8
