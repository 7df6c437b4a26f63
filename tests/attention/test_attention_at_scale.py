"""What only a GPU shows: real sizes, the same bits, graphs, and memory."""

import pytest
import torch
import torch.nn.functional as F

from cutegemm import attention
from cutegemm.bench.attention.contenders import CUDNN, PAGED
from cutegemm.bench.attention.measure import measure
from cutegemm.bench.attention.suites import Case
from cutegemm.bench.peers import OURS
from tests.attention import cases

pytestmark = pytest.mark.hopper


@pytest.fixture(autouse=True)
def on_the_gpu():
    torch.manual_seed(9527)
    with torch.device("cuda"):
        yield


def train(q, k, v, grad, **options):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attention(*leaves, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


@pytest.mark.parametrize(
    "case",
    [
        Case(2, 8, 2, 3000, 3000, 128, causal=True, trains=True),
        Case(9, 12, 12, 577, 577, 64, trains=True),
        Case(3, 32, 8, 1, 20000, 128),
    ],
    ids=str,
)
def test_the_error_is_near_cudnns(case, monkeypatch):
    monkeypatch.setattr("cutegemm.bench.attention.contenders.has_flash_4", lambda: False)
    outcomes = measure(case, rounds=0).outcomes
    for name in {OURS, PAGED} & outcomes.keys():
        assert outcomes[name].failure is None
        assert outcomes[name].error <= 1.5 * outcomes[CUDNN].error


def test_a_querys_bits_do_not_depend_on_the_other_queries():
    call = cases.make(3, (8, 2), (1500, 1500), (128, 128))
    louder = call.q.clone()
    louder[:, :, 1::2] *= 16
    first, second = (attention(q, call.k, call.v, return_lse=True) for q in (call.q, louder))
    assert all(torch.equal(x[:, :, ::2], y[:, :, ::2]) for x, y in zip(first, second, strict=True))


@pytest.mark.parametrize("width", [64, 128])
def test_every_run_has_the_same_bits(width):
    call = cases.make(3, (8, 2), (1500, 1500), (width, width))
    inputs = call.q, call.k, call.v, torch.randn_like(call.q)
    first = train(*inputs, is_causal=True)
    for _ in range(100):
        assert all(map(torch.equal, train(*inputs, is_causal=True), first))


def test_a_causal_mask_gives_what_is_causal_does():
    """Here a tile's list is longer than the listing kernel has lanes."""
    call = cases.make(1, (2, 2), (4800, 4800))
    inputs = call.q, call.k, call.v, torch.randn_like(call.q)
    masked = train(*inputs, attn_mask=cases.causal_mask(4800, 4800))
    for found, wanted in zip(masked, train(*inputs, is_causal=True), strict=True):
        cases.assert_near(found, wanted.double(), roundings=3, each_row=False)


def test_one_graph_serves_every_length():
    call = cases.paged()
    call.k.normal_(), call.v.normal_(), call.block_table.random_(len(call.k))
    cache = {"kv_lengths": call.kv_lengths, "block_table": call.block_table}
    attention(call.q, call.k, call.v, **cache)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = attention(call.q, call.k, call.v, **cache, return_lse=True)
    for lengths in ((1, 400, 17), (129, 0, 256)):
        call.kv_lengths.copy_(cases.ints(*lengths))
        graph.replay()
        cases.assert_forward(call, outs)


@pytest.mark.parametrize("length", [8192, 131072])
def test_memory_grows_with_the_length(length):
    inputs = torch.randn(4, 1, 9, length, 128, dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, *_ = train(*inputs, is_causal=True)
    # The result and three gradients, and a few floats for each query.
    assert torch.cuda.max_memory_allocated() - before <= 1.1 * inputs.nbytes
    q, k, v = inputs[:3, :, -1:].double()
    cases.assert_near(out[:, -1:, -1:], F.scaled_dot_product_attention(q[:, :, -1:], k, v), 2)


def test_offsets_pass_32_bits():
    """The second sequence lies 17 GiB after the first, beyond the low digit of a row map."""
    step = 17 * 2**29
    memory = torch.empty(step + 2 * 200 * 64, dtype=torch.bfloat16)
    call = cases.make(2)
    call.k = memory.as_strided(call.k.shape, (step, 200 * 64, 64, 1)).copy_(call.k)
    cases.assert_forward(call, attention(call.q, call.k, call.v, return_lse=True))
