"""The backend finds a head with its loss, or says why it leaves them apart."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from cutegemm import compile_report
from cutegemm.ops import cross_entropy
from tests.integration.backend.harness import SIZES, K, check, compiled, fused, randn, weight

CLASSES = 301


def targets(device="cpu"):
    return torch.randint(CLASSES, (3, 40), device=device)


def per_token(logits, target, **settings):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none", **settings)


FORMS = {
    "a cast": lambda y, t: per_token(y.float(), t),
    "no cast": per_token,
    "settings": lambda y, t: per_token(y.float(), t, ignore_index=7, label_smoothing=0.2),
    "a soft cap": lambda y, t: per_token((torch.tanh(y / 2.0) * 2.0).float(), t),
    "a shift": lambda y, t: nn.CrossEntropyLoss(reduction="none")(
        y.float()[..., :-1, :].contiguous().view(-1, CLASSES), t[..., 1:].reshape(-1)
    ),
}


def run_head(form, device="cpu", **keywords):
    target = targets(device)
    inputs = randn(3, 40, K), weight(CLASSES), randn(CLASSES)
    check(lambda *xs: form(F.linear(*xs), target), *(x.to(device) for x in inputs), **keywords)


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("form", FORMS)
def test_the_forms_of_a_loss(form, training, log):
    run_head(FORMS[form], training=training)
    assert fused() == ["linear_cross_entropy" + "_keeping" * training + " bias"]
    assert not compile_report().left


def written_over(y, t):
    t.add_(0)
    return per_token(y.float(), t)


@pytest.mark.parametrize(
    ("form", "why"),
    [
        (lambda y, t: (per_token(y.float(), t), y), "something else reads the logits"),
        (lambda y, t: per_token(y.float(), t, weight=torch.ones(CLASSES)), "weights of classes"),
        (written_over, "add_ comes between"),
        (lambda y, t: per_token(y[..., 1:].float(), t % 300), None),
        (lambda y, t: per_token((torch.tanh(y / 2.0) * 3.0).float(), t), None),
        (lambda y, t: per_token(y.transpose(0, 1).float(), t), None),
    ],
)
def test_what_stays_apart(form, why, log):
    run_head(form)
    assert fused() == ["gemm bias"]
    assert [why in entry.reason for entry in compile_report().left] == [True] * bool(why)


def test_logits_that_would_be_computed_twice_stay_apart(log, monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_BYTES", 1)
    run_head(FORMS["a cast"], training=True)
    assert "computed twice" in compile_report().left[0].reason


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        """Only the loss's gradient shows, since one number's error is a matter of luck."""
        out = self.model(tokens, labels=tokens, use_cache=False, output_hidden_states=True)
        return out.hidden_states[-1].float() / 1000 + (out.loss - out.loss.detach())


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_loss_as_transformers_writes_it(family, device):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    config = transformers.AutoConfig.for_model(family, **SIZES | heads | {"vocab_size": CLASSES})
    model = Loss(transformers.AutoModelForCausalLM.from_config(config)).to(device, torch.bfloat16)
    check(model, targets(device), training=True)
    assert fused()[-1] == "linear_cross_entropy_keeping"
    assert compile_report().fused[len(fused()) - 1].layer == "model.lm_head"


def test_under_autocast_and_with_any_number_of_tokens(log):
    def function(x, w, target):
        with torch.autocast("cpu", torch.bfloat16):
            return per_token(F.linear(x, w), target)

    run, w = compiled(function, dynamic=True), weight(CLASSES).float()
    for length in (40, 9):
        x, target = randn(3, length, K).float(), targets()[:, :length].clone()
        torch.testing.assert_close(run(x, w, target), function(x, w, target), rtol=0.01, atol=0.01)
    assert fused() == ["linear_cross_entropy"]
