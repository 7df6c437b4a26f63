"""Runs a function compiled, eagerly and in float32, and compares the three."""

import copy

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from cutegemm.backend import compile_report
from cutegemm.backend.products import BATCHED

M, N, K = 24, 48, 32

# Rounding to e4m3 errs by 2.7% in the mean square, and to int8, on normal rows, by under 0.9%. A
# gated pair has four such operands, which doubles that; the bounds allow three times as much.
QUANTIZED_ERROR = {"fp8": 0.08, "int8": 0.027}


class Decoder(nn.Module):
    """Two readers of one activation, a gated pair and a residual."""

    def __init__(self, width=K, hidden=N):
        super().__init__()
        self.q, self.v = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        x = self.q(x) * self.v(x)
        normal = F.rms_norm(x, x.shape[-1:])
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


def randn(*shape, scale=1.0, dtype=torch.bfloat16, device="cpu"):
    return (scale * torch.randn(shape, device=device)).to(dtype)


def weight(n=N, k=K, **keywords):
    return randn(n, k, scale=k**-0.5, **keywords)


def compiled(model, **keywords):
    return torch.compile(model, backend="cutegemm", fullgraph=True, **keywords)


def error(result, exact):
    return ((result.double() - exact.double()).norm() / exact.double().norm()).item()


def fused(backward=False):
    """Each call of one pass, as "gemm bias relu"."""
    entries = [entry for entry in compile_report().fused if entry.backward == backward]
    return [" ".join((entry.call, *entry.epilogue)) for entry in entries]


def layers_left():
    """Whether attention and rotary embeddings show as batches depends on transformers' version."""
    return [entry for entry in compile_report().left if entry.reason != BATCHED]


def notes():
    return " ".join(entry.note for entry in compile_report().fused)


def _run(model, inputs, training, wide=False, autocast=False):
    """The outputs, then any gradients."""

    def prepared(x):
        x = x.float() if wide and x.is_floating_point() else x.clone()
        return x.detach().requires_grad_(training and x.is_floating_point())

    inputs = tree_map_only(torch.Tensor, prepared, inputs)
    device = tree_leaves(inputs)[0].device.type
    with torch.set_grad_enabled(training), torch.autocast(device, torch.bfloat16, autocast):
        outputs = [y for y in tree_leaves(model(*inputs)) if isinstance(y, torch.Tensor)]
    if not training:
        return outputs
    leaves = [x for x in tree_leaves(inputs) if x.requires_grad]
    if isinstance(model, torch.nn.Module):
        leaves += [x for x in model.parameters() if x.requires_grad]
    seeded = torch.Generator().manual_seed(1)
    seeds = [torch.randn(y.shape, generator=seeded).bfloat16().to(y) for y in outputs]
    gradients = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
    return outputs + [gradient for gradient in gradients if gradient is not None]


def check(model, *inputs, training=False, autocast=False, run=None, **keywords):
    """Each output and gradient must be within 1.5 times eager's error against float32."""
    wide = copy.deepcopy(model).float() if isinstance(model, torch.nn.Module) else model
    exact = _run(wide, inputs, training, wide=True)
    eager = _run(model, inputs, training, autocast=autocast)
    run = compiled(model, **keywords) if run is None else run
    ours = _run(run, inputs, training, autocast=autocast)
    for i, (result, expected, reference) in enumerate(zip(ours, eager, exact, strict=True)):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), i
        assert error(result, reference) <= 1.5 * error(expected, reference), i


class FirstOutput(nn.Module):
    def __init__(self, model, **keywords):
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, tokens):
        return self.model(tokens, **self.keywords)[0]


def small_gpt2():
    off = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(n_layer=1, n_embd=128, n_head=2, vocab_size=1025, **off)
    return FirstOutput(transformers.GPT2LMHeadModel(config), use_cache=False)


SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 128}


def small_llama():
    config = transformers.LlamaConfig(
        num_attention_heads=8, num_key_value_heads=4, head_dim=64, **SIZES
    )
    return FirstOutput(transformers.LlamaModel(config), use_cache=False)


def small_bert():
    off = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(num_attention_heads=2, **SIZES, **off)
    model = transformers.BertModel(config, add_pooling_layer=False)
    # Softmax cancels the keys' bias, so its gradient is nothing but rounding.
    model.encoder.layer[0].attention.self.key.bias.requires_grad_(False)
    return FirstOutput(model)


GPT2_BLOCK = [
    "gemm bias",
    "attention",
    "gemm bias residual",
    "norm bias",
    "gemm bias gelu_tanh",
    "gemm bias residual",
]

# Each with the calls of its forward pass, but for an RMSNorm's, which training does not have.
SMALL_MODELS = {
    "gpt2": (small_gpt2, [*GPT2_BLOCK, "gemm"]),
    "llama": (
        small_llama,
        ["joined_linear", "attention", "gemm residual", "gated_linear silu", "gemm residual"],
    ),
    "bert": (
        small_bert,
        ["joined_linear bias", *GPT2_BLOCK[1:4], "gemm bias gelu", "gemm bias residual"],
    ),
}


def forward_calls():
    return [each.replace("_keeping", "") for each in fused() if each != "norm"]
