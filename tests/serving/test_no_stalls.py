"""Every kernel that a size can need is compiled ahead. The oracle is the planner, size by size."""

import os
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cutegemm
from cutegemm import quantize_weights, swap_linears, torch_private, warm_up
from cutegemm.backend import ahead, compiler
from cutegemm.ops.rehearsal import rehearse
from cutegemm.ops.sketch import Sketch, list_kernels
from cutegemm.runtime import cache, workers
from cutegemm.runtime.device import H100_SXM
from cutegemm.runtime.local import local_device

ROWS = [*range(1, 19), *(int(2 ** random.Random(i).uniform(4, 16)) for i in range(25))]


def meta(*shape, **keywords):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta", **keywords)


def needed(function, sizes):
    """Plan the calls that a function makes at each size."""
    with rehearse() as calls:
        for size in sizes:
            function(size)
    return list_kernels(map(Sketch.of, calls), local_device())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1024, 1024, dtype=torch.bfloat16, device="meta")

    def forward(self, x):
        return F.relu(self.layer(x) + x)


@pytest.fixture
def fetched(log, monkeypatch):
    """The kernels that the backend asks for, as if the CPU were an H100."""
    kernels = set()
    monkeypatch.setattr(compiler, "first_hopper", lambda inputs: H100_SXM)
    monkeypatch.setattr(ahead, "fetch_kernels", kernels.update)
    # Folding would drop all that a meta output is computed from.
    with torch_private.inductor_config.patch(joint_graph_constant_folding=False):
        yield kernels


def test_a_swapped_model_and_its_gradients(warmed):
    swap_linears(model := Block())
    count = warm_up(model, meta(64, 1024, requires_grad=True))
    used = needed(lambda m: model(meta(m, 1024, requires_grad=True)).sum().backward(), ROWS)
    assert used <= warmed and count == len(warmed) and len({x.signature for x in used}) > 3


def test_a_row_in_place_of_a_tile_and_a_changing_alignment(warmed):
    def layers(x):
        y = cutegemm.linear(x, meta(512, 512), bias=x)
        return cutegemm.gemm(meta(512, 512), y.T)  # whose rows are as long as x has rows

    warm_up(layers, meta(64, 512))
    one, odd, even = (needed(lambda m: layers(meta(m, 512)), [m]) for m in (1, 1001, 1000))
    assert len({x.signature for x in one | odd | even}) >= 4
    assert needed(lambda m: layers(meta(m, 512)), ROWS) | odd | even <= warmed


def test_bounds_rule_kernels_out(warmed):
    swap_linears(model := Block().requires_grad_(False))
    warm_up(model, meta(2, 3, 1024), sizes={0: range(1, 3), 1: range(1, 9)})
    assert warmed == needed(lambda m: model(meta(m, 1024)), range(1, 17))


def test_a_quantised_model_with_attention(warmed):
    layer = nn.Sequential(nn.Linear(256, 256, dtype=torch.bfloat16))
    quantize_weights(layer, "int4")
    layer.to("meta")

    def attend(x):
        q = layer(x).unflatten(2, (2, 128)).transpose(1, 2)
        return cutegemm.attention(q, q, q, is_causal=True)

    with torch.no_grad():
        warm_up(attend, meta(1, 8, 256))
        assert needed(lambda m: attend(meta(1 + m % 3, m, 256)), ROWS) <= warmed


def test_the_steps_of_a_loss_and_the_widths_of_a_softmax(warmed):
    def loss(x, target):
        scores = cutegemm.softmax(x.T)
        return cutegemm.linear_cross_entropy(x, meta(1000, 64), target), scores

    def inputs(m):
        return meta(m, 64), torch.empty(m, dtype=torch.long, device="meta")

    warm_up(loss, inputs(32))
    used = needed(lambda m: loss(*inputs(m)), ROWS)
    assert used <= warmed and "LossSpec" in {type(x).__name__ for x in used}


def test_the_backend_fetches_both_passes_while_inductor_works(fetched, monkeypatch):
    has_started, skip = threading.Event(), compiler.compile_fx_inner

    def inductor(*arguments, **settings):
        assert has_started.wait(60)
        return skip(*arguments, **settings)

    monkeypatch.setattr(ahead, "fetch_kernels", lambda x: (fetched.update(x), has_started.set()))
    monkeypatch.setattr(compiler, "compile_fx_inner", inductor)
    run = torch.compile(Block(), backend="cutegemm", dynamic=True)
    run(meta(64, 1024, requires_grad=True))
    before = set(fetched)
    run(meta(64, 1024, requires_grad=True)).sum().backward()
    rows = [m for m in ROWS if m > 1]
    used = needed(lambda m: run(meta(m, 1024, requires_grad=True)).sum().backward(), rows)
    assert len(used) > 6 and used <= before == fetched


def test_the_backend_keeps_to_the_bounds_that_torch_knows(fetched):
    run, x = torch.compile(Block().requires_grad_(False), backend="cutegemm"), meta(8, 1024)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=40)
    run(x)
    assert fetched == needed(lambda m: run(meta(m, 1024)), range(2, 41))


def test_symbols_that_have_to_be_equal_are_moved_together(fetched):
    inputs = [meta(3, 4, 50, 64) for _ in range(3)]
    for x in inputs:
        torch._dynamo.maybe_mark_dynamic(x, (0, 2))
    torch.compile(lambda *xs: cutegemm.attention(*xs), backend="cutegemm")(*inputs)
    used = needed(lambda m: cutegemm.attention(*[meta(9, 4, m, 64)] * 3), ROWS)
    assert len(used) > 2 and used <= fetched


@pytest.mark.parametrize("options", [{}, {"quantize": "fp8"}])
def test_the_backend_ahead_of_time(options, warmed, fetched):
    model = Block().requires_grad_(False)
    warm_up(model, meta(64, 1024), backend=options)
    assert not fetched
    run = torch.compile(model, backend="cutegemm", options=options)
    for m in (64, 1, 300):
        run(meta(m, 1024))
    assert fetched == warmed and len(warmed) > 8


def test_a_size_that_the_model_fixes_is_reported(warmed):
    with pytest.warns(UserWarning, match="only for a size of 5"):
        warm_up(lambda x: cutegemm.gemm(x, meta(8, 8)) * len(x), meta(5, 8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": 4}, "holds no tensor"),
        ({"sizes": range(9)}, "pass a range for a dimension"),
        ({"sizes": {1: range(1, 9)}}, "no dimension that an input can vary in"),
        ({"sizes": {0: range(9)}}, "positive sizes"),
        ({"backend": "cutegemm"}, "pass True, False or"),
        ({"backend": {"quantise": "fp8"}}, "is it 'quantize'"),
    ],
)
def test_bad_arguments(arguments, message, warmed):
    with pytest.raises((TypeError, ValueError), match=message):
        warm_up(Block(), **{"inputs": meta(4, 1024), **arguments})


def test_it_compiles_and_shows_progress(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CUTEGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_object_files", {})
    for shown in ("2/2", ""):
        assert warm_up(lambda x: cutegemm.rms_norm(cutegemm.softmax(x)), meta(4, 64), sizes={}) == 2
        assert shown in (text := capsys.readouterr().err) and bool(text) == bool(shown)
    assert len(list(tmp_path.rglob("*.o"))) == 2


def test_a_free_worker_takes_the_next_job(monkeypatch):
    """The first job waits for the third, which a deal in turns would give the same worker."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    waits = """any(
        __import__("time").sleep(0.05) or __import__("os").path.exists("2.answer")
        for _ in range(600)
    )"""
    jobs = [(waits,), ("0",), ("1",), ("2",)]
    assert workers.map_in_workers(eval, jobs, {}) == [True, 0, 1, 2]


@pytest.mark.hopper
def test_no_call_compiles_after_the_first():
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU()).to("cuda", torch.bfloat16)
    run = torch.compile(model.requires_grad_(False), backend="cutegemm", dynamic=True)
    run(torch.randn(64, 256).to("cuda", torch.bfloat16))
    kernels = len(cache._object_files)
    for m in ROWS[1:]:
        x = torch.randn(m, 256, device="cuda", dtype=torch.bfloat16)
        torch.testing.assert_close(run(x), model(x), atol=2e-2, rtol=2e-2)
    assert len(cache._object_files) == kernels
