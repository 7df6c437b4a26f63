"""The backend with Inductor behind it: its name, options, caches and report."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters

import cutegemm
from cutegemm.backend import compiler, padding
from cutegemm.ops.gemm import Gemm
from cutegemm.runtime.local import local_device
from tests.integration.backend.harness import (
    Decoder,
    K,
    M,
    N,
    check,
    compiled,
    fused,
    randn,
    weight,
)

ROOT = Path(__file__).parents[3]

IN_A_CHECKOUT = """
import sys, torch
from importlib import metadata
installed = metadata.entry_points
metadata.entry_points = lambda **query: metadata.EntryPoints(
    point for point in installed(**query) if point.name != "cutegemm"
) if query else installed()
if {dynamo_first}:
    assert "cutegemm" not in torch.compiler.list_backends()
import cutegemm
assert {dynamo_first} or "torch._inductor.compile_fx" not in sys.modules
assert torch._dynamo.lookup_backend("cutegemm").__name__ == "cutegemm"
"""


def test_the_entry_point_names_the_backend():
    assert torch._dynamo.lookup_backend("cutegemm") is cutegemm.backend.instance


@pytest.mark.parametrize("dynamo_first", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_a_checkout_that_is_not_installed(dynamo_first):
    script = IN_A_CHECKOUT.format(dynamo_first=dynamo_first)
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"quantise": "fp8"}}, "'quantise' is unknown .is it 'quantize'"),
        ({"options": {"quantize": "fp4"}}, '\'fp4\': pass "fp8", "int8" or None'),
        ({"options": {"quantize": ["fp8"]}}, 'pass "fp8"'),
        ({"options": {"unquantized": "lm_head"}}, "pass a list of names"),
        ({"options": {"dry_run": "no"}}, "pass True or False"),
        ({"options": {"triton.cudagraphs": "yes"}}, "triton.cudagraphs"),
        ({"mode": "fastest"}, "fastest"),
    ],
)
def test_bad_options(keywords, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        compiled(nn.Linear(K, N), **keywords)(torch.randn(M, K))


def test_inductor_gets_its_mode_and_options(log, monkeypatch):
    seen, graphs = [], []

    def spy(module, inputs, **settings):
        seen.append((bool(settings["cudagraphs"]), torch._inductor.config.max_fusion_size))
        return compiler._skip(module, inputs)

    monkeypatch.setattr(compiler, "compile_fx_inner", spy)
    layer, default = nn.Linear(K, N).bfloat16(), torch._inductor.config.max_fusion_size
    check(layer, randn(M, K), mode="reduce-overhead")
    options = {"max-fusion-size": 7, "joint_custom_pre_pass": graphs.append}
    check(layer, randn(M, K), training=True, options=options)
    assert seen == [(True, default), (False, 7), (False, 7)]
    assert len(graphs) == 1


@pytest.mark.usefixtures("empty_caches")
def test_warm_caches_give_the_same_report_and_no_stale_graph(on_cpu):
    model, x = nn.Sequential(nn.Linear(K, N), nn.ReLU()).bfloat16(), randn(M, K)

    def calls(**keywords):
        torch.compiler.reset()
        on_cpu.clear()
        with torch.no_grad():
            torch.compile(model, **keywords)(x)
        return [name for name, *_ in on_cpu], str(cutegemm.compile_report())

    cold = calls(backend="cutegemm")
    assert cold[0] == ["gemm"] and "gemm + bias + relu" in cold[1]
    assert calls(backend="inductor")[0] == []
    assert calls(backend="cutegemm", options={"quantize": "int8"})[0] == ["quantize", "scaled_gemm"]
    hits = counters["inductor"]["fxgraph_cache_hit"]
    assert calls(backend="cutegemm") == cold
    assert calls(backend="cutegemm", options={"quantize": "int8"})[0] == ["quantize", "scaled_gemm"]
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 2


def test_ragged_logits_and_their_gradient_are_written_aligned(on_cpu):
    def head(x, w, bias):
        return F.linear(x, w, bias).float().log_softmax(-1)[..., :8]

    inputs = randn(2, padding.MANY_ROWS // 2, K), weight(1025), randn(1025)
    check(head, *inputs, training=True)
    (_, (_, w), _), *gradients = on_cpu
    first, second = (args[0] for _, args, _ in gradients)
    assert first.data_ptr() == second.data_ptr()
    assert {w.shape[1], max(first.stride()), max(second.stride())} == {1088}


def test_ragged_logits_that_are_returned_stay_contiguous(log):
    x = randn(padding.MANY_ROWS, K)
    assert compiled(lambda x, w: F.linear(x, w))(x, weight(1025)).is_contiguous()


def test_a_dry_run_reports_and_leaves_the_model_to_torch():
    model, x = Decoder().bfloat16(), randn(M, K)
    assert torch.equal(compiled(model, options={"dry_run": True})(x), model(x))
    assert fused() == ["gemm bias", "gemm", "gated_linear_keeping silu", "gemm residual"]
    assert len(fused(backward=True)) == 8


def test_the_report_as_text(log):
    assert "Nothing has been compiled" in str(cutegemm.compile_report())
    model = nn.Sequential(nn.ModuleList(nn.Linear(K, K) for _ in range(3)), nn.Linear(K, N))
    model[0].bfloat16()

    def run(model, x):
        for layer in model[0]:
            x = layer(x).relu()
        return model[1](x.float())

    x = randn(M, K)
    with torch.no_grad():
        compiled(run)(model, x)
    layer = model[0][0]
    plan = Gemm(x, layer.weight.T, layer.bias, activation="relu").plan(local_device())
    assert str(cutegemm.compile_report()).splitlines() == [
        "Graph 1: 3 calls of cutegemm, 1 left to torch",
        "  Fused:",
        "    3 × 0.*, 24×32×32: gemm + bias + relu",
        f"      {plan}",
        "  Left:",
        "    1, 24×48×32: it is in float32, and too small to pay for the copies that its operands "
        "need",
    ]
