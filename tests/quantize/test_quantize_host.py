"""`quantize` with no GPU: its checks, its layouts, its tiling and its machine code."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from cutegemm import quantize
from cutegemm.kernels.parts.hardware import LIMITS, SMALLEST_SCALE
from cutegemm.kernels.quantize.spec import (
    CHUNK,
    RECIPES,
    QuantizeSpec,
    RefreshSpec,
    Tiling,
)
from cutegemm.ops.quantize import Quantize, quantize_in_torch
from cutegemm.ops.scales import dequantize
from cutegemm.runtime.compiler import compile_kernels
from cutegemm.runtime.device import H100_SXM

E4M3 = torch.float8_e4m3fn


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def empty_quantized(x, dtype, recipe):
    return Quantize(x, dtype, recipe).empty_results()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (([1.0],), TypeError, "x is a list"),
        ((torch.eye(2).half().to_sparse(),), TypeError, "sparse"),
        ((zeros(4, 4).float(),), TypeError, r"x is torch.float32.*x\.bfloat16\(\)"),
        ((zeros(4, 4), torch.uint8), TypeError, "dtype is torch.uint8: use one of .*int8"),
        ((zeros(4, 4), "int8"), TypeError, "dtype is 'int8'"),
        ((zeros(4, 4), E4M3, "block"), ValueError, "recipe is 'block': use one of .*'1x128'"),
        ((zeros(4, 4), E4M3, [1, 128]), ValueError, r"recipe is \[1, 128\]"),
        ((zeros(),), ValueError, "needs a last dimension"),
        ((zeros(4), E4M3, "128x128"), ValueError, "needs a matrix"),
    ],
)
def test_bad_input_is_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        quantize(*arguments)


@pytest.mark.parametrize(
    ("recipe", "shape", "strides"),
    [
        ("tensor", (1, 1, 1), (1, 1, 1)),
        ("row", (2, 130, 1), (130, 1, 1)),
        ("1x128", (2, 130, 3), (130, 1, 260)),
        ("128x128", (2, 2, 3), (6, 3, 1)),
    ],
)
def test_the_results_layouts(recipe, shape, strides):
    values, scales = empty_quantized(meta(2, 130, 257), torch.int8, recipe)
    assert (values.shape, values.stride()) == ((2, 130, 257), (130 * 272, 272, 1))
    assert (scales.shape, scales.stride(), scales.dtype) == (shape, strides, torch.float32)


@pytest.mark.parametrize("recipe", RECIPES)
def test_symbolic_sizes_gain_no_guard(recipe):
    environment, real = ShapeEnv(), torch.empty(3, 200, 300, dtype=torch.bfloat16)
    with FakeTensorMode(shape_env=environment) as mode:
        x = mode.from_tensor(real, static_shapes=False)
        values, _ = empty_quantized(x, E4M3, recipe)
    assert isinstance(values.stride(0), torch.SymInt)
    assert not environment.guards


def test_the_reference_on_numbers_worked_by_hand():
    x = torch.tensor([[254, -5, 3, 0], [0, 0, 0, 0], [1, torch.inf, 0, 0], [torch.nan, 1, 0, 0]])
    values, scales = quantize_in_torch(x.half(), torch.int8, "row")
    assert values.tolist() == [[127, -2, 2, 0], [0] * 4, [0] * 4, [0] * 4]  # ties go to even
    assert scales[:2].tolist() == [[2], [SMALLEST_SCALE]]
    assert scales[2:].isnan().all()


@pytest.mark.parametrize(
    ("recipe", "height", "width"),
    [("tensor", 200, 300), ("row", 1, 300), ("1x128", 1, 128), ("128x128", 128, 128)],
)
def test_the_reference_scales_each_block_by_its_own_peak(recipe, height, width):
    x = torch.randn(200, 300, generator=torch.Generator().manual_seed(0)).bfloat16()
    values, scales = quantize_in_torch(x, E4M3, recipe)
    peaks = [[float(b.abs().max()) for b in band.split(width, 1)] for band in x.split(height)]
    assert torch.equal(scales, torch.tensor(peaks) / 448)
    torch.testing.assert_close(dequantize(values, scales), x.double(), rtol=2**-4, atol=2e-5)


@st.composite
def views(draw):
    """Any order of dimensions, with gaps, broadcasts and an offset. Each element is its address."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 8]), min_size=2, max_size=5))
    strides, extent = [0] * len(shape), 1
    for i in draw(st.just(range(len(shape))[::-1]) | st.permutations(range(len(shape)))):
        strides[i] = extent * draw(st.sampled_from([1, 1, 1, 2, 0]))
        extent = max(extent, strides[i] * shape[i])
    return torch.empty(extent + 8).bfloat16().as_strided(shape, strides, draw(st.integers(0, 8)))


def addresses(shape, strides):
    indices = itertools.product(*map(range, shape))
    return [sum(i * step for i, step in zip(index, strides, strict=True)) for index in indices]


@given(views(), st.sampled_from(RECIPES))
def test_three_dimensions_reach_the_same_elements_in_the_same_order(x, recipe):
    spec, (sizes, strides, _), copies_x = Quantize(x, E4M3, recipe).plan(H100_SXM)
    source = x.contiguous() if copies_x else x
    values, scales = empty_quantized(x, E4M3, recipe)
    assert addresses(sizes, strides[0]) == addresses(x.shape, source.stride())
    assert addresses(sizes, strides[1]) == addresses(x.shape, values.stride())
    if recipe != "tensor":
        blocks = sizes[0], 1 if recipe == "128x128" else sizes[1], 1
        assert addresses(blocks, strides[2]) == addresses(scales.shape, scales.stride())
    if spec.aligned:
        starts = addresses(sizes, strides[0])[::CHUNK]
        assert all((source.data_ptr() + 2 * start) % 16 == 0 for start in starts)
    assert not copies_x or x.dim() > 3


@given(st.sampled_from(RECIPES), st.tuples(*(st.integers(1, 10**n) for n in (1, 4, 5))))
def test_the_tiles_cover_the_tensor_and_none_is_empty(recipe, sizes):
    spec = QuantizeSpec("bfloat16", "int8", recipe, aligned=False)
    lanes, levels, across, down, tiles, parts = Tiling.of(spec, sizes)
    height, width = levels, lanes * CHUNK
    height, width = (height * spec.chunks, width) if spec.blocked else (height, width * spec.chunks)
    assert (down - 1) * height < sizes[1] <= down * height
    assert (across * parts - 1) * width < sizes[2] <= across * parts * width
    assert tiles == sizes[0] * down * across
    assert lanes % 32 == 0 and lanes * levels <= 1024 if recipe == "row" else lanes * levels == 256
    assert recipe != "128x128" or (height, width) == (128, 128)


def test_an_aligned_tensor_moves_in_whole_chunks():
    pairs = zip(RECIPES, itertools.cycle(LIMITS))
    specs = [QuantizeSpec("bfloat16", dtype, recipe, aligned=True) for recipe, dtype in pairs]
    for spec, binaries in zip(specs, compile_kernels(specs), strict=True):
        kernels = binaries.machine_code()
        assert len(kernels) == 1 + (spec.recipe == "tensor")
        for code in kernels:
            assert not code.spills
            assert not code.count("ATOMG", "RED", "REDG")
            # Single words are peaks and scales.
            assert {"LDG.E.128"} == set(code.count("LDG")) - {"LDG.E"}
            assert set(code.count("STG")) <= {"STG.E.64", "STG.E"}
        # The next call may not start before the one before this has ended.
        last = next(x for x in binaries.ptx.split(".entry")[1:] if "quantize_tiles" in x[:200])
        assert last.index("griddepcontrol.wait") < last.index("griddepcontrol.launch_dependents")


@pytest.mark.parametrize(
    "recipe", [pytest.param(x, marks=[pytest.mark.sweep] * (x != "row")) for x in RECIPES]
)
def test_any_other_tensor_has_a_kernel_too(recipe):
    (binaries,) = compile_kernels([QuantizeSpec("float16", "int8", recipe, aligned=False)])
    for code in binaries.machine_code():
        assert not code.spills
        assert set(code.count("LDG")) <= {"LDG.E.U16", "LDG.E"}


def test_the_kernel_that_watches_weights_does_not_spill():
    (binaries,) = compile_kernels([RefreshSpec("float32", "bfloat16", "float8_e4m3fn")])
    (code,) = binaries.machine_code()
    assert not code.spills and code.count("REDUX")
