"""Adapters as peft writes them, and `torch._grouped_mm`."""

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from cutegemm import compile_report
from cutegemm.bench.choices import runner
from cutegemm.kernels.gemm.planner.ranking import rank
from cutegemm.lab.library import emulate_product, small_gpu
from cutegemm.ops.adapted import ADAPTED
from cutegemm.runtime.cache import fetch_kernels
from cutegemm.runtime.compiler import compile_kernels
from cutegemm.runtime.local import local_device
from tests.integration.backend.harness import Decoder, check, fused, randn

WIDTH, HIDDEN = 264, 320


def adapted(model, device="cpu", float32=False, targets="all-linear", **settings):
    config = peft.LoraConfig(
        target_modules=targets, init_lora_weights=False, **{"r": 16, "lora_alpha": 24} | settings
    )
    return peft.get_peft_model(
        model.to(device, torch.bfloat16), config, autocast_adapter_dtype=float32
    )


def with_tails(backward=False):
    return [name for name in fused(backward) if name.startswith("adapted")]


@pytest.mark.parametrize("kind", ["bfloat16", "float32", "autocast"])
def test_a_training_step_fuses_the_gate_and_the_residual_again(kind, device):
    model = adapted(Decoder(WIDTH, HIDDEN), device, float32=kind != "bfloat16")
    check(model, randn(2, 40, WIDTH, device=device), training=True, autocast=kind == "autocast")
    names = [name.split()[0].removeprefix("adapted_") for name in with_tails()]
    assert len(names) == 4 and names[2] == "gated_linear_keeping"
    assert with_tails()[3] == "adapted_gemm residual"
    assert len(with_tails(backward=True)) == 5
    assert not compile_report().left


@pytest.mark.parametrize("settings", [{"r": 3}, {"targets": ["up"]}, {"use_rslora": True}], ids=str)
def test_other_ranks_and_layers(settings, device):
    check(adapted(Decoder(WIDTH, HIDDEN), device, **settings), randn(40, WIDTH, device=device))
    assert sum("adapted_gated_linear" in name for name in fused()) == 1


def test_inductor_keeps_the_parts_of_float32_apart(on_cpu):
    layer = adapted(nn.Sequential(nn.Linear(WIDTH, HIDDEN)), float32=True)
    x, seed = randn(40, WIDTH), randn(40, HIDDEN)
    trained = [p for p in layer.parameters() if p.requires_grad]
    ours, theirs = (
        torch.autograd.grad(f(x), trained, seed)
        for f in (torch.compile(layer, backend="cutegemm"), layer)
    )
    assert with_tails() == ["adapted_gemm bias"]
    for mine, expected in zip(ours, theirs, strict=True):
        assert (mine - expected).norm() < 2**-20 * expected.norm()


def test_two_adapters_a_halved_weight_and_checkpointing(log):
    def layer(x, w, a, b, c, d):
        def inside(x):
            y = F.linear(x, w) + F.linear(F.linear(x, a), b) * 0.5 + F.linear(F.linear(x, c), d)
            gate, up = y.chunk(2, -1)
            return F.silu(gate) * up

        return checkpoint(inside, x, use_reentrant=False)

    shapes = (24, WIDTH), (HIDDEN, WIDTH), (8, WIDTH), (HIDDEN, 8), (16, WIDTH), (HIDDEN, 16)
    check(layer, *(randn(*shape, scale=0.2) for shape in shapes), training=True)
    assert with_tails() == ["adapted_gated_linear_keeping silu"]


def test_a_base_that_has_another_reader_keeps_its_own_values(log):
    def layer(x, w, t, u):
        y = x @ w
        return y + t @ u, y

    check(layer, *(randn(*shape) for shape in ((24, WIDTH), (WIDTH, 48), (24, 8), (8, 48))))
    assert not with_tails()


def tailed(name, device, m=70, n=72, k=200, rank=20):
    def integers(*shape):
        return torch.randint(-2, 3, shape).to(device, torch.bfloat16)

    x, t, declaration = integers(m, k), integers(m, rank), ADAPTED[name].declaration
    if name == "gemm":  # as in the backward pass, with N contiguous
        return declaration(x, integers(k, n), c=integers(m, n), a2=t, b2=integers(rank, n))
    tails = {"a2": t, "b2": integers(n, rank), "up2": integers(rank, n).T}
    return declaration(x, integers(n, k), integers(n, k), "relu", **tails)


@pytest.mark.parametrize("name", ["gemm", "gated_linear"])
def test_a_tail_in_the_emulator(name):
    call, gpu = tailed(name, "cpu"), small_gpu(4)
    call.validate()
    (found,), _ = emulate_product(call, call.plan(gpu), *compile_kernels(call.kernels(gpu)))
    assert torch.equal(found, call.reference()[0].bfloat16())


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["gemm", "gated_linear"])
def test_a_tail_by_every_plan(name):
    call, device = tailed(name, "cuda", 300, 328, 1096, 72), local_device()
    choices = [each.choice for each in rank(call.plan(device).problem, device)]
    fetch_kernels({call.plan(device, choice).spec.kernel for choice in choices})
    for choice in choices:
        run = runner(call, choice)
        run(call)[0].fill_(torch.nan)  # the next call gets the same memory
        assert torch.equal(run(call)[0], call.reference()[0].bfloat16()), choice


def test_torchs_grouped_product_and_its_gradients(device):
    offs = torch.tensor([8, 8, 40], dtype=torch.int32, device=device)
    x, w = randn(40, 32, device=device), randn(3, 48, 32, device=device)
    check(lambda x, w: torch._grouped_mm(x, w.mT, offs), x, w, training=True)
    assert (fused(), fused(backward=True)) == (["grouped_gemm"], ["grouped_gemm"] * 2)
