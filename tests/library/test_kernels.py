"""Each kernel on the GPU, whether or not the planner would choose it for these shapes."""

import functools

import forms
import pytest
import torch
from kinds import each_of, every_kernel, in_every_cluster, trials
from reference import integers, normal

from cutegemm.calls.dispatch import prepare
from cutegemm.calls.lowering import lower
from cutegemm.calls.request import GEMM, Request, check_arguments
from cutegemm.planning.candidates import adapted
from cutegemm.planning.plan import Choice
from cutegemm.planning.spec import KernelSpec

pytestmark = pytest.mark.hopper


def runner(choice, request):
    """With the kernel adapted to the request. None if it cannot serve it."""
    pad = not choice.config.thread_loads
    problem = lower(request, check_arguments(request), (pad, pad)).problem
    signature = (problem.swapped() if choice.swapped else problem).signature()
    choice = choice._replace(config=adapted(choice.config, signature))
    if KernelSpec(signature, choice.config).misfit:
        return None
    return functools.partial(prepare(request, choice=choice).run, request)


def assert_exact(choice, request, expected):
    if (run := runner(choice, request)) is None:
        pytest.skip("the planner does not offer this kernel for this kind of product")
    forms.assert_exact(run, expected, (request.a.shape, request.b.shape, choice))


def product(a, b, bias=None, c=None):
    exact = a.float() @ b.float() + (0 if c is None else c.float() + bias)
    return Request(GEMM, a, b, bias, c), [exact]


@every_kernel
def test_exact_on_small_integers(config):
    for (m, n, k), choice in trials(config):
        assert_exact(choice, *product(integers(m, k), integers(n, k).T))


@every_kernel
def test_exact_with_the_other_major_modes_a_batch_and_the_epilogue(config):
    for (m, n, k), choice in trials(config):
        offset = int(config.thread_loads)
        a, b = integers(2, k, m).mT, integers(2, k, n + offset)[..., offset:]
        assert_exact(choice, *product(a, b, bias=integers(n), c=integers(2, m, n)))


@every_kernel
def test_exact_with_rows_that_tma_cannot_store(config):
    for (m, n, k), choice in trials(config, clusters=False):
        assert_exact(choice, *product(integers(m, k), integers(n + 1, k).T))


@every_kernel
def test_exact_when_the_preactivation_is_kept(config):
    for shape, choice in trials(config, clusters=False):
        assert_exact(choice, *forms.kept(*shape))


@every_kernel
@pytest.mark.parametrize(
    ("recipe", "dtype"), [("block", forms.E4M3), ("row", torch.int8)], ids=["blocks", "int8"]
)
def test_exact_with_scales(config, recipe, dtype):
    for shape, choice in trials(config, clusters=False):
        assert_exact(choice, *forms.scaled(*shape, recipe, (dtype, dtype)))


@each_of("gated")
def test_exact_when_gated(config):
    for shape, choice in trials(config):
        assert_exact(choice, *forms.gated(*shape, keep=not config.pingpong))


@each_of("grouped")
@pytest.mark.parametrize(("mode", "recipe"), [("m", None), ("m", "block"), ("k", None)])
def test_exact_in_groups(config, mode, recipe):
    shape = (3000, 2056, 400) if mode == "m" else (904, 1096, 3000)
    request, expected = forms.grouped(mode, [0, 130, 130, 131, 700, 2999], *shape, recipe)
    for launch in in_every_cluster(config):
        assert_exact(Choice(launch), request, expected)


@every_kernel
def test_the_same_bits_on_a_hundred_runs(config):
    for (m, n, k), choice in trials(config, clusters=False):
        run = runner(choice, Request(GEMM, normal(m, k), normal(n, k).T))
        (first,) = run()
        assert not torch.stack([(run()[0] != first).any() for _ in range(100)]).any()
