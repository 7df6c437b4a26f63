"""Inputs that have broken other GEMM libraries."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference import assert_product, integers, normal

from cutegemm import gemm, linear

pytestmark = pytest.mark.hopper


@pytest.mark.parametrize(("m", "n", "k"), [(2, 4, 3), (127, 129, 65), (8, 50257, 768), (1, 1, 1)])
def test_odd_sizes(m, n, k):
    a, b = normal(m, k), normal(n, k).T
    assert_product(gemm(a, b), a, b)


@pytest.mark.parametrize(("m", "n"), [(0, 16), (16, 0)])
def test_an_empty_result(m, n):
    result = gemm(normal(m, 8), normal(8, n), bias=normal(n), out_dtype=torch.float32)
    assert (result.shape, result.dtype, result.is_cuda) == ((m, n), torch.float32, True)


def test_no_depth_leaves_the_epilogue():
    a, b = normal(130, 0), normal(0, 72)
    terms = {"c": normal(130, 72), "bias": normal(72), "beta": 2.0, "activation": "relu"}
    assert_product(gemm(a, b, **terms), a, b, **terms)


@pytest.mark.parametrize("n", [32768, 32769])
def test_more_than_2_to_the_31_outputs(n):
    a, b = normal(65664, 64), normal(n, 64).T
    result = gemm(a, b)
    for rows in (slice(0, 64), slice(65500, None)):
        assert_product(result[rows], a[rows], b)


@pytest.mark.parametrize(("m", "n", "k"), [(127, 129, 65), (5, 300, 380), (3000, 250, 130)])
def test_padded_rows_keep_their_padding(m, n, k):
    a, b, padded = normal(m, 384)[:, :k], normal(k, 384)[:, :n], normal(m + 1, 384)
    expected = padded.clone()
    expected[:m, :n] = gemm(a, b, out=padded[:m, :n])
    assert_product(padded[:m, :n], a, b)
    assert torch.equal(padded, expected)


@pytest.mark.parametrize("name", ["a", "b", "c", "bias", "out"])
def test_a_view_one_element_into_its_storage(name):
    shapes = {"a": (256, 128), "b": (128, 192), "c": (256, 192), "bias": (192,), "out": (256, 192)}
    arguments = {each: normal(*shape) for each, shape in shapes.items()}
    gemm(**arguments)  # the same shapes and strides must not be taken for the same call
    arguments[name] = normal(arguments[name].numel() + 1)[1:].view(shapes[name])
    result = gemm(**arguments)
    del arguments["out"]
    assert_product(result, **arguments)


@pytest.mark.parametrize("size", [1000, 1001])
def test_operands_cut_from_nan(size):
    a, b, c = (torch.full_like(normal(1024, 1024), torch.nan)[:size, :size] for _ in range(3))
    for operand in (a, b, c):
        operand.normal_()
    assert_product(gemm(a, b, c=c), a, b, c=c)


def test_strides_of_zero():
    a, b = normal(136, 72).expand(3, 136, 72), normal(3, 72, 264)
    assert_product(gemm(a, b), a, b)
    gradient_of_sum = normal(1, 1).expand(136, 72)
    assert_product(gemm(gradient_of_sum, b), gradient_of_sum, b)


def test_c_is_not_read_when_beta_is_zero():
    a, b = normal(256, 64), normal(256, 64).T
    assert_product(gemm(a, b, c=torch.full_like(a @ b, torch.nan), beta=0), a, b)


@pytest.mark.parametrize(("m", "n", "k"), [(4096, 2048, 128), (1000, 1001, 128), (16, 512, 4096)])
def test_out_is_c(m, n, k):
    a, b, c = normal(m, k), normal(n, k).T, normal(m, n)
    before = c.clone()
    gemm(a, b, c=c, beta=0.5, out=c)
    assert_product(c, a, b, c=before, beta=0.5)


def test_a_side_stream_orders_the_call():
    a, b, stream = torch.zeros_like(normal(512, 256)), normal(512, 256).T, torch.cuda.Stream()
    gemm(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        result = gemm(a.normal_(), b)
    stream.synchronize()
    assert_product(result, a, b)


@pytest.mark.parametrize(("m", "n", "k"), [(512, 512, 256), (127, 129, 65), (256, 256, 32768)])
def test_a_graph_replays_with_new_values(m, n, k):
    a, b, graph = normal(m, k), normal(n, k).T, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the first call, with its compilation, is captured too
        result = gemm(a, b)
    for _ in range(3):
        a.normal_()
        graph.replay()
        assert_product(result, a, b)


@pytest.mark.parametrize(("m", "n", "k"), [(256, 256, 32768), (16, 1024, 8192)])
def test_splits_on_two_streams_and_threads_at_once(m, n, k):
    operands = [(integers(m, k), integers(n, k).T) for _ in range(2)]
    torch.cuda.synchronize()

    def repeat(pair):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [gemm(*pair) for _ in range(50)]

    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(repeat, operands))
    torch.cuda.synchronize()
    for (a, b), repeats in zip(operands, results, strict=True):
        expected = (a.double() @ b.double()).bfloat16()
        assert all(torch.equal(result, expected) for result in repeats)


@pytest.mark.parametrize("m", [8, 512, 4096])
def test_each_call_of_a_chain_sees_the_last_ones_result(m):
    """A kernel starts before the one before it has ended, and must wait for its operands."""
    start, shift = integers(m, 1024), torch.eye(1024, device="cuda").roll(1, 0).bfloat16()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x = start
        for _ in range(100):
            x = linear(x, shift)
    graph.replay()
    assert torch.equal(x, start.roll(100, 1))


@pytest.mark.parametrize("fused", [False, True])
def test_the_same_bits_a_thousand_times(fused):
    a, b = normal(4096, 128), normal(4096, 128).T
    terms = {"c": normal(4096, 4096), "bias": normal(4096)} if fused else {}
    first = gemm(a, b, **terms)
    assert_product(first, a, b, **terms)
    assert not torch.stack([(gemm(a, b, **terms) != first).any() for _ in range(1000)]).any()
