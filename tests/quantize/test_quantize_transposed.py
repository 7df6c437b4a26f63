"""The kernel that quantises a matrix and its transpose has `quantize`'s bits for each."""

import pytest
import torch

from cutegemm.lab.library import emulate_product
from cutegemm.ops.quantize import quantize_in_torch
from cutegemm.ops.quantize_transposed import (
    E4M3,
    QUANTIZE_TRANSPOSED,
    QuantizeTransposed,
    quantize_both_ways,
    quantize_matrix,
)
from cutegemm.runtime.cache import load_kernels
from cutegemm.runtime.compiler import compile_kernels
from cutegemm.runtime.device import H100_SXM

RECIPES = ("row", "1x128", "128x128")
every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def matrix(rows, columns, device="cpu", dtype=torch.bfloat16, pitch=None):
    """Rows and columns of unlike sizes, one of each all zeros, cut from a buffer of NaN."""
    torch.manual_seed(0)
    down, across = (torch.rand(n, device=device) ** 3 for n in (rows, columns))
    down[1:2] = across[1:2] = 0
    buffer = torch.full((rows + 1, pitch or columns), torch.nan, device=device, dtype=dtype)
    values = torch.randn(rows, columns, device=device) * down[:, None] * across
    return buffer[:rows, :columns].copy_(values)


def assert_same(found, x, recipe):
    for own, expected in zip(found, quantize_in_torch(x, E4M3, recipe), strict=True):
        torch.testing.assert_close(own.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def case(recipe, both, *shape, sweep=False, **layout):
    marks = [pytest.mark.sweep] * sweep
    return pytest.param(recipe, both, shape, layout, marks=marks, id=f"{recipe}-{both}-{shape}")


@pytest.mark.parametrize(
    ("recipe", "both", "shape", "layout"),
    [
        case("row", True, 131, 264, pitch=272),
        case("1x128", True, 259, 136, pitch=144),
        case("128x128", False, 130, 265, dtype=torch.float16),
        case("row", True, 4230, 3, sweep=True),  # more tiles than a thread has loads in flight
        case("row", False, 131, 264, sweep=True),
        case("1x128", True, 131, 137, sweep=True),
        case("1x128", False, 131, 264, sweep=True),
        case("128x128", True, 131, 264, sweep=True),
    ],
)
def test_in_the_emulator(recipe, both, shape, layout):
    x = matrix(*shape, **layout)
    x[-1, -1] = torch.inf
    call = QuantizeTransposed(x, recipe, both)
    (binaries,) = compile_kernels([(plan := call.plan(H100_SXM)).spec])
    found, (run,) = emulate_product(call, plan, binaries)
    assert_same(found[:2], x.T, recipe)
    if both:
        assert_same(found[2:], x, recipe)
    assert len(run.launches) == (3 if recipe == "row" else 1)
    assert not run.counts.shared_stores.conflicts
    if plan.spec.aligned:
        kernels = binaries.machine_code()
        assert not any(code.spills for code in kernels)
        assert sum(code.count("LDG")["LDG.E.128"] for code in kernels) == 8 + 8 * (recipe == "row")


@pytest.mark.parametrize(
    ("x", "recipe", "error", "words"),
    [
        (torch.ones(2, 2, 2).half(), "row", ValueError, "pass a matrix"),
        (torch.ones(2, 2).half(), "tensor", ValueError, "or call quantize"),
        (torch.ones(2, 2).half(), "rows", ValueError, "recipe is 'rows'"),
        (torch.ones(2, 2), "row", TypeError, "x is torch.float32"),
    ],
)
def test_bad_input_is_refused(x, recipe, error, words):
    with pytest.raises(error, match=words):
        QUANTIZE_TRANSPOSED.call((x, recipe, True))


@pytest.mark.hopper
@every_recipe
def test_on_the_gpu(recipe):
    shapes = (1, 8), (3, 5), (128, 128), (131, 264), (1088, 4104), (4230, 137)
    matrices = [matrix(*shape, "cuda") for shape in shapes]
    wide = matrix(300, 264, "cuda", pitch=384)
    wide[7, 9] = torch.nan
    matrices += [wide, wide.T, wide[:, 1:], wide[:, ::2], wide[:1].expand(200, -1)]
    calls = [QuantizeTransposed(x, recipe, both) for x in matrices for both in (False, True)]
    load_kernels({call.plan(H100_SXM).spec for call in calls})  # in parallel
    for x in matrices:
        straight, transposed = quantize_both_ways(x, recipe)
        assert_same(straight, x, recipe)
        assert_same(transposed, x.T, recipe)
        assert_same(QUANTIZE_TRANSPOSED.call((x, recipe, False)), x.T, recipe)


@pytest.mark.hopper
@every_recipe
def test_a_captured_call_follows_new_values(recipe):
    x, graph = matrix(2048, 4096, "cuda"), torch.cuda.CUDAGraph()
    quantize_both_ways(x, recipe)
    with torch.cuda.graph(graph):
        found = [quantize_both_ways(x * 2**i, recipe) for i in range(3)]
    for _ in range(3):
        x.normal_()
        graph.replay()
        for i, (straight, transposed) in enumerate(found):
            assert_same(straight, x * 2**i, recipe)
            assert_same(transposed, x.T * 2**i, recipe)


@pytest.mark.hopper
def test_more_than_two_billion_elements():
    x = torch.zeros(65664, 32768, device="cuda", dtype=torch.bfloat16)
    x[-128:] = matrix(128, 32768, "cuda")
    values, scales = quantize_matrix(x.T, "row")
    assert_same((values[:, -128:], scales), x[-128:].T, "row")
