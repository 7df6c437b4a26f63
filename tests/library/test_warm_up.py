"""warm_up compiles what later calls need, and no more. None of it needs a GPU."""

import pytest
import torch
from reference import meta

import cutegemm as calls
from cutegemm import quantize, warm_up
from cutegemm.ops.define import Definition
from cutegemm.runtime import cache
from cutegemm.runtime.local import local_device

ROWS = (1, 2, 16, 100, 128, 129, 700, 4096)
FP8 = torch.float8_e4m3fn


@pytest.fixture
def warmed(monkeypatch):
    """The kernels that warm_up asks for."""
    kernels = set()
    monkeypatch.setattr("cutegemm.ops.warm_up.fetch_kernels", kernels.update)
    return kernels


@pytest.fixture
def used(monkeypatch):
    """The same of the calls themselves, which are planned and not launched."""
    kernels = set()

    def plan(definition, arguments, out=None):
        call = definition.declaration(*arguments)
        kernels.update(call.kernels(local_device()))
        return [output.empty(arguments[0]) for output in call.outputs()]

    monkeypatch.setattr(Definition, "call", plan)
    return kernels


def empty_quantized(x, dtype, recipe):
    return torch.ops.cutegemm.quantize(x, dtype, recipe)


@pytest.mark.parametrize(("n", "k"), [(4096, 1024), (1001, 777)])
def test_linear(n, k, warmed, used):
    weight = meta(n, k)
    count = warm_up(weight, ROWS, bias=True, activation="gelu", residual=True)
    for m in ROWS:
        calls.linear(meta(m, k), weight, meta(n), activation="gelu", residual=meta(m, n))
    assert warmed == used and count == len(used) > 1


@pytest.mark.parametrize("options", [{}, {"activation": "gelu_tanh"}])
def test_gated_linear(options, warmed, used):
    gate, up = meta(2 * 1536, 576).chunk(2)
    count = warm_up(gate, ROWS, gated=True, **options)
    for m in ROWS:
        calls.gated_linear(meta(m, 576), gate, up, **options)
    assert warmed == used and count == len(used) > 1


@pytest.mark.parametrize("k", [1024, 1004])
@pytest.mark.parametrize(
    ("x_dtype", "dtype", "recipes", "options"),
    [
        (torch.bfloat16, FP8, ("row", "row"), {}),
        (torch.bfloat16, FP8, ("tensor", "tensor"), {"fast_accum": True, "activation": "relu"}),
        (torch.bfloat16, FP8, ("1x128", "128x128"), {"out_dtype": torch.float32}),
        (torch.bfloat16, FP8, ("128x128", "1x128"), {}),
        (torch.float16, torch.int8, ("row", "tensor"), {"out_dtype": torch.float16}),
    ],
)
def test_quantize_and_scaled_gemm(x_dtype, dtype, recipes, options, k, warmed, used):
    weight, scale = empty_quantized(meta(2048, k), dtype, recipes[1])
    count = warm_up(weight, ROWS, bias=True, recipes=recipes, **options)
    for m in ROWS:
        a, scale_a = calls.quantize(meta(m, k).to(x_dtype), dtype, recipes[0])
        calls.scaled_gemm(a, weight.T, scale_a, scale.T, bias=meta(2048).to(x_dtype), **options)
    assert warmed == used and count == len(used) > 2


def test_grouped_gemm(warmed, used):
    experts = meta(8, 1536, 2048)
    count = warm_up(experts, ROWS)
    for m in ROWS:
        calls.grouped_gemm(meta(m, 2048), experts.mT, meta(8).int())
    assert warmed == used and count == len(used) > 1


@pytest.mark.parametrize("recipes", [("tensor", "tensor"), ("row", "row"), ("1x128", "128x128")])
def test_grouped_gemm_in_eight_bits(recipes, warmed, used):
    experts, scale = empty_quantized(meta(8, 1536, 2048), FP8, recipes[1])
    count = warm_up(experts, ROWS, recipes=recipes)
    for m in ROWS:
        a, scale_a = calls.quantize(meta(m, 2048), FP8, recipes[0])
        calls.grouped_gemm(a, experts.mT, meta(8).int(), scale_a=scale_a, scale_b=scale.mT)
    assert warmed == used and count == len(used) > 1


def test_an_empty_result_needs_no_kernel(warmed):
    assert warm_up([meta(0, 64), meta(4, 0, 64)], 16) == 0
    assert warm_up(meta(64, 64).to(FP8), 0, recipes=("row", "row")) == 0
    assert not warmed


def test_the_kernels_are_stored_where_the_calls_look(monkeypatch, tmp_path, used):
    monkeypatch.setenv("CUTEGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_object_files", {})
    (weight, scale), double = empty_quantized(meta(256, 256), FP8, "row"), lambda x: 2 * x
    assert warm_up([weight, weight], (0, 16), activation=double, recipes=("row", "row")) == 2
    a, scale_a = quantize(meta(16, 256))
    calls.scaled_gemm(a, weight.T, scale_a, scale.T, activation=double)
    assert len(used) == 2 and all(cache.read_entry(cache.entry_path(spec)) for spec in used)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": meta(8)}, "no matrix"),
        ({"weights": meta(8, 8).double()}, "float64"),
        ({"rows": 1.5}, "rows is 1.5"),
        ({"rows": [-1]}, "not negative"),
        ({"bias": meta(8)}, "bias is a Tensor: pass True"),
        ({"gated": meta(8, 8)}, "gated is a Tensor: pass True"),
        ({"activation": "tanh"}, "unknown"),
        ({"gated": True, "residual": True}, "residual is True, but gated_linear has none"),
        ({"weights": meta(2, 8, 8), "residual": True}, "but grouped_gemm has none"),
        ({"weights": meta(2, 8, 8), "gated": True}, "gated is True, but grouped_gemm"),
        ({"fast_accum": True}, "without recipes"),
        ({"weights": meta(8, 8).to(FP8)}, "such as recipes="),
        ({"recipes": ("row", "row")}, "recipes are for 8 bits"),
        ({"recipes": "row"}, "pass x's and the weight's"),
        ({"recipes": ("row", "column")}, "pass x's and the weight's"),
        ({"weights": meta(256, 256).to(FP8), "recipes": ("row", "128x128")}, "float32 scales of"),
    ],
)
def test_it_refuses_before_it_compiles(arguments, message, warmed):
    with pytest.raises((TypeError, ValueError), match=message):
        warm_up(**{"weights": meta(8, 8), "rows": 4, **arguments})
    assert not warmed
