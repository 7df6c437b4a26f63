"""`quantize` gives the bits of its reference."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cutegemm import quantize
from cutegemm.kernels.parts.hardware import SMALLEST_SCALE
from cutegemm.kernels.quantize.spec import RECIPES
from cutegemm.ops.product import NARROW_DTYPES
from cutegemm.ops.quantize import quantize_in_torch
from cutegemm.ops.scales import dequantize

pytestmark = pytest.mark.hopper
every_recipe = pytest.mark.parametrize("recipe", RECIPES)
every_dtype = pytest.mark.parametrize("dtype", NARROW_DTYPES, ids=str)

E4M3 = torch.float8_e4m3fn


def varied(*shape, dtype=torch.bfloat16):
    """Magnitudes that differ widely, so that a scale from the wrong place shows."""
    generator = torch.Generator("cuda").manual_seed(9527)
    x, exponent = torch.randn(2, *shape, device="cuda", generator=generator)
    return (x * exponent.exp()).to(dtype)


def assert_same(found, wanted):
    for ours, twins in zip(found, wanted, strict=True):
        assert ours.dtype == twins.dtype
        torch.testing.assert_close(ours.float(), twins.float(), rtol=0, atol=0, equal_nan=True)


def check(x, recipe, dtype=E4M3):
    wanted = quantize_in_torch(x, dtype, recipe)
    for spoiled in quantize(x, dtype, recipe):  # the next call gets the same memory
        spoiled.fill_(3)
    del spoiled
    assert_same(quantize(x, dtype, recipe), wanted)


@every_recipe
def test_shapes(recipe):
    for shape in (
        *((1, 1), (1, 8), (3, 5), (127, 129), (128, 128), (130, 264), (1088, 768), (9, 7168)),
        *((2, 3, 200, 136), (5000, 24), (2, 32768), (3, 32776), (2, 100_001), (2100, 4104)),
    ):
        check(varied(*shape), recipe)


@pytest.mark.parametrize("recipe", ["tensor", "row", "1x128"])
def test_a_vector(recipe):
    check(varied(1000), recipe)


@every_dtype
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16])
def test_every_finite_value_of_every_type(source, dtype):
    """Rows of neighbouring values: subnormal peaks, the largest ones, and many ties."""
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device="cuda").view(source)
    check(x.nan_to_num().view(-1, 1024), "row", dtype)
    check(x.nan_to_num().view(-1, 8), "row", dtype)


@every_recipe
def test_views_cut_from_a_buffer_of_nan(recipe):
    for cut in (
        lambda b: b[:, :, :130, :256],  # padded rows
        lambda b: b[0, 0, :130, :250],  # rows that end within a chunk
        lambda b: b[0, 0, :130, 1:257],  # an odd address
        lambda b: b[0, 0, :130, ::3],
        lambda b: b[0, :, :130, :200].mT,
        lambda b: b[:, :2, :70, :256].permute(2, 1, 0, 3),  # no two dimensions merge
    ):
        x = cut(torch.full((2, 3, 140, 384), torch.nan, dtype=torch.bfloat16, device="cuda"))
        check(x.copy_(varied(*x.shape)), recipe)
    check(varied(1, 130, 256).expand(3, -1, -1), recipe)
    check(varied(130, 1).expand(-1, 256), recipe)


@every_recipe
@pytest.mark.parametrize("shape", [(0, 256), (5, 0), (2, 0, 130)])
def test_an_empty_tensor(recipe, shape):
    values, scales = quantize(varied(*shape), E4M3, recipe)
    assert dequantize(values, scales).shape == shape
    assert (scales == SMALLEST_SCALE).all()


@every_recipe
def test_zeros_get_the_smallest_scale(recipe):
    values, scales = quantize(varied(130, 256).zero_(), E4M3, recipe)
    assert not values.float().any()
    assert (scales == SMALLEST_SCALE).all()


@pytest.mark.parametrize("fault", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize(
    ("recipe", "dtype", "sharers"),
    [
        ("tensor", E4M3, (slice(None), slice(None))),
        *(("row", dtype, (129, slice(None))) for dtype in NARROW_DTYPES),
        ("1x128", E4M3, (129, slice(128, 256))),
        ("128x128", E4M3, (slice(128, 256), slice(128, 256))),
    ],
)
def test_a_fault_spoils_just_the_elements_that_share_its_scale(recipe, dtype, sharers, fault):
    x = varied(300, 384)
    x[129, 201] = fault
    values, scales = quantize(x, dtype, recipe)
    spoiled = torch.zeros_like(x, dtype=torch.bool)
    spoiled[sharers] = True
    assert scales.isnan().sum() == 1
    assert torch.equal(dequantize(values, scales).isnan(), spoiled)
    held = values.float()[spoiled]
    assert (held == 0).all() if dtype == torch.int8 else held.isnan().all()


@every_recipe
def test_more_than_two_billion_elements(recipe):
    """The ends are quantised as they are alone, given that they hold the tensor's peak."""
    x = torch.zeros(65664 + 128, 32768, dtype=torch.bfloat16, device="cuda")
    ends = x[:128] = x[-128:] = varied(128, 32768)
    values, scales = quantize(x, E4M3, recipe)
    wanted = quantize_in_torch(ends, E4M3, recipe)
    assert_same((values[:128], scales[: len(wanted[1])]), wanted)
    assert_same((values[-128:], scales[-len(wanted[1]) :]), wanted)


def test_a_row_of_more_than_two_billion_elements():
    x = torch.zeros(2**31 + 4096, dtype=torch.bfloat16, device="cuda")
    end = x[-4096:] = varied(4096)
    for recipe in ("tensor", "1x128"):
        values, scales = quantize(x, E4M3, recipe)
        wanted = quantize_in_torch(end, E4M3, recipe)
        assert_same((values[-4096:], scales[-len(wanted[1]) :]), wanted)


@every_recipe
def test_a_graph_on_a_side_stream_follows_new_values(recipe):
    source, stream, graph = varied(2048, 1024), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    quantize(source, E4M3, recipe)
    with torch.cuda.graph(graph, stream=stream):
        # Each call reads what the kernel just before wrote, and reuses the memory of the last.
        for factor in (8, 4, 2):
            results = None
            results = quantize(source * factor, E4M3, recipe)
    for shrink in (1, 0.1, 0.01):
        source *= shrink
        graph.replay()
        assert_same(results, quantize_in_torch(source * 2, E4M3, recipe))


def test_a_thread_that_has_not_used_the_gpu_before():
    x = varied(64, 256)
    first = quantize(x)
    with ThreadPoolExecutor(1) as threads:
        assert_same(threads.submit(quantize, x).result(), first)


@every_recipe
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
def test_the_host_never_waits_and_the_bits_never_change(recipe):
    x = varied(1024, 4096)
    first = quantize(x, E4M3, recipe)
    torch.cuda.set_sync_debug_mode("error")
    try:
        repeats = [quantize(x, E4M3, recipe) for _ in range(50)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for again in repeats:
        assert_same(again, first)


def test_a_gradient_is_not_dropped_in_silence():
    x = varied(4, 64).requires_grad_()
    with torch.no_grad():
        check(x, "row")
    with pytest.raises(RuntimeError, match=r"requires a gradient.*detach"):
        quantize(x)
