import pytest
import torch
from torch._inductor.utils import fresh_cache

from cutegemm.backend import compiler, products
from tests.integration.logged import logged_calls


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def on_cpu(monkeypatch):
    """The pass takes CPU tensors, so references stand in for kernels. Gives the log of calls."""
    monkeypatch.setattr(products, "unusable", lambda device: None)
    with logged_calls() as log:
        yield log


@pytest.fixture
def log(on_cpu, monkeypatch):
    """As `on_cpu`, and the final graphs are interpreted: compiling their C++ takes seconds each."""
    monkeypatch.setattr(compiler, "compile_fx_inner", compiler._skip)
    return on_cpu


@pytest.fixture
def empty_caches():
    with fresh_cache():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("log")
    return request.param
