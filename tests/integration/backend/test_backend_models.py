"""Models from transformers, with references for the kernels."""

from collections import Counter

import pytest
import torch
import transformers

from cutegemm import compile_report
from tests.integration.backend.harness import (
    GPT2_BLOCK,
    SMALL_MODELS,
    check,
    compiled,
    error,
    forward_calls,
    fused,
    layers_left,
)

TEXT = (
    "The Eiffel Tower stands in Paris, beside the river Seine. It was built for the world's fair "
    "of 1889, and for forty years it was the tallest building in the world."
)


@pytest.fixture(scope="module")
def distilgpt2():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        exact = model(tokens).logits
        return model.bfloat16(), tokens, exact, model(tokens).logits


def divergence(logits, exact):
    """Kullback and Leibler's, in nats a token."""
    ours, theirs = (x[0].float().log_softmax(-1) for x in (logits, exact))
    return torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True).item()


@torch.no_grad()
def test_distilgpt2_has_the_same_logits(distilgpt2, on_cpu):
    model, tokens, exact, eager = distilgpt2
    logits = compiled(model)(tokens, use_cache=False).logits
    assert error(logits, exact) <= 1.5 * error(eager, exact)
    assert divergence(logits, exact) <= 1.5 * divergence(eager, exact)
    assert fused() == [*GPT2_BLOCK, *["norm bias", *GPT2_BLOCK] * 5, "gemm"]
    assert len(on_cpu) == 42 and not compile_report().left
    assert compile_report().fused[4].layer == "transformer.h.0.mlp.c_fc"


@torch.no_grad()
@pytest.mark.parametrize("name", ["fp8", pytest.param("int8", marks=pytest.mark.sweep)])
def test_distilgpt2_in_eight_bits(name, distilgpt2, log):
    model, tokens, exact, _ = distilgpt2
    logits = compiled(model, options={"quantize": name})(tokens, use_cache=False).logits
    calls = Counter(entry[0] for entry in log)
    assert calls == {"quantize": 24, "scaled_gemm": 24, "attention": 6, "gemm": 1}
    assert "'*lm_head'" in compile_report().fused[-1].note
    assert divergence(logits, exact) < 0.02  # perplexity within about 2%


@pytest.mark.parametrize(
    ("name", "training"),
    [
        pytest.param(name, training, marks=[pytest.mark.sweep] * (training == (name == "bert")))
        for name in SMALL_MODELS
        for training in (False, True)
    ],
)
def test_one_graph_with_no_layer_left(name, training, log):
    make, forward = SMALL_MODELS[name]
    model = make().bfloat16().train(training)
    run = compiled(model, dynamic=not training)
    for shape in ((3, 21),) if training else ((3, 21), (5, 40)):
        check(model, torch.randint(100, shape), training=training, run=run)
    assert len(compile_report().graphs) == 1 and not layers_left()
    assert forward_calls() == forward
    weights = {"gpt2": 5, "llama": 7, "bert": 6}[name]
    tails = 2 * (name == "llama")  # products so narrow that they join a sum as an adapter's does
    calls = 2 * weights + 1 + forward.count("norm bias") - tails
    assert len(fused(backward=True)) == calls * training
