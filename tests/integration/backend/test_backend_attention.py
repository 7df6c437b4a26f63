"""The backend takes torch's attention, or says why it does not."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

from cutegemm import compile_report
from tests.integration.backend.harness import SIZES, FirstOutput, check, compiled, fused, randn

sdpa = F.scaled_dot_product_attention
FORWARD, BACKWARD = "attention_keeping", "attention_backward"


def heads(device="cpu", count=4, length=70, width=64, **keywords):
    return randn(2, length, count, width, device=device, **keywords).transpose(1, 2)


def repeated(x):
    batch, count, length, width = x.shape
    return (
        x[:, :, None, :, :].expand(batch, count, 2, length, width).reshape(batch, -1, length, width)
    )


def keys_heads(log):
    return [arguments[1].shape[1] for name, arguments, _ in log if name.startswith("attention")]


def test_both_passes_are_taken(device):
    def model(q, k, v, shown):
        return sdpa(q, repeated(k), repeated(v), shown, scale=0.2).transpose(1, 2).flatten(2)

    shown = torch.ones(2, 1, 70, 70, dtype=torch.bool, device=device).tril()
    check(model, heads(device), heads(device, 2), heads(device, 2), shown, training=True)
    assert (fused(), fused(backward=True)) == ([FORWARD], [BACKWARD])
    assert "forward" in compile_report().fused[0].plan


def test_repeated_heads_are_read_once(log):
    check(lambda q, k: sdpa(q, repeated(k), repeated(k)), heads(), heads(count=2))
    assert keys_heads(log) == [2]


def test_a_repeat_that_is_written_to_stays(log):
    def model(q, k):
        keys, values = repeated(k), repeated(k)
        keys[:, 0] = 0
        return sdpa(q, keys, values)

    check(model, heads(), heads(count=2))
    assert keys_heads(log) == [4]


def test_the_result_has_torchs_strides(log):
    q, k = heads().permute(2, 1, 0, 3).contiguous().permute(2, 1, 0, 3), heads()
    assert compiled(sdpa)(q, k, k).stride() == sdpa(q, k, k).stride()
    assert fused() == ["attention"]


def test_under_checkpointing_and_autocast(log):
    def model(q):
        return checkpoint(lambda x: sdpa(x, x, x, is_causal=True) * 2, q, use_reentrant=False)

    check(model, heads(dtype=torch.float32), training=True, autocast=True)
    assert [name for name, *_ in log] == [FORWARD, FORWARD, BACKWARD]


def test_one_graph_serves_every_length(log):
    def model(q):
        return sdpa(q, q, q, is_causal=True)

    run = compiled(model, dynamic=True)
    for length in (70, 33):
        check(model, heads(length=length), run=run)
    assert len(compile_report().graphs) == 1 and len(log) == 2


def test_a_llama_with_padding(device):
    class Padded(FirstOutput):
        def forward(self, tokens, real):
            return self.model(tokens, attention_mask=real, use_cache=False)[0] * real[..., None]

    config = transformers.LlamaConfig(
        num_attention_heads=4, num_key_value_heads=2, head_dim=64, **SIZES
    )
    model = Padded(transformers.LlamaModel(config)).to(device, torch.bfloat16)
    real = torch.arange(300, device=device) >= torch.tensor([[0], [140]], device=device)
    check(model, torch.randint(128, (2, 300), device=device), real, training=True)
    assert FORWARD in fused() and BACKWARD in fused(backward=True)


LEFT = {
    "dropout": lambda q: sdpa(q, q, q, dropout_p=0.5),
    "float32": lambda q: sdpa(*[q.float()] * 3),
    "no multiple of 8": lambda q: sdpa(*[q[..., :20]] * 3),
    "not (batch, heads": lambda q: sdpa(*[q[0]] * 3),
    "mask is added": lambda q: sdpa(q, q, q, q @ q.mT),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_left_has_its_reason(log, reason):
    compiled(LEFT[reason])(heads())
    (entry,) = (x for x in compile_report().left if x.reason.startswith("attention: "))
    assert reason in entry.reason and entry.shape[:2] == (70, 70) and not log


def test_a_dry_run_leaves_the_model_as_it_is(on_cpu):
    q = heads()
    assert torch.equal(compiled(sdpa, options={"dry_run": True})(q, q, q), sdpa(q, q, q))
    assert fused() == ["attention"] and not on_cpu
