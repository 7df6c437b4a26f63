"""Each kernel on the GPU, whether or not the planner would choose it for these shapes."""

import pytest
import torch
from kinds import every_kernel, trials
from reference import integers, normal

from cutegemm.calls.dispatch import prepare
from cutegemm.calls.request import GEMM, Request
from cutegemm.planning.candidates import adapted
from cutegemm.planning.spec import Signature

pytestmark = pytest.mark.hopper


def runner(choice, a, b, bias=None, c=None):
    request = Request(GEMM, a, b, bias, c)
    prepared = prepare(request, choice=choice)
    return lambda: prepared.run(request)[0]


def assert_exact(choice, a, b, bias=None, c=None):
    run = runner(choice, a, b, bias, c)
    run().fill_(torch.nan)  # the next call gets the same memory
    expected = a.float() @ b.float() + (0 if c is None else c.float() + bias)
    assert torch.equal(run(), expected.to(a.dtype)), (a.shape, b.shape, choice)


@every_kernel
def test_exact_on_small_integers(config):
    for (m, n, k), choice in trials(config):
        assert_exact(choice, integers(m, k), integers(n, k).T)


@every_kernel
def test_exact_with_the_other_major_modes_a_batch_and_the_epilogue(config):
    config = adapted(config, Signature(c_dtype="bfloat16", c_like_out=True))
    for (m, n, k), choice in trials(config):
        offset = int(config.thread_loads)
        a, b = integers(2, k, m).mT, integers(2, k, n + offset)[..., offset:]
        assert_exact(choice, a, b, bias=integers(n), c=integers(2, m, n))


@every_kernel
def test_exact_with_rows_that_tma_cannot_store(config):
    for (m, n, k), choice in trials(adapted(config, Signature(out_aligned=False))):
        assert_exact(choice, integers(m, k), integers(n + 1, k).T)


@every_kernel
def test_the_same_bits_on_a_hundred_runs(config):
    for (m, n, k), choice in trials(config):
        run = runner(choice, normal(m, k), normal(n, k).T)
        first = run()
        assert not torch.stack([(run() != first).any() for _ in range(100)]).any()
