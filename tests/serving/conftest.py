import pytest

from cutegemm import warming
from tests.integration.backend.conftest import device, fresh_compiler, log, on_cpu  # noqa: F401


@pytest.fixture
def warmed(monkeypatch):
    """The kernels that warm_up asks for."""
    kernels = set()
    monkeypatch.setattr(warming, "fetch_kernels", lambda specs, progress: kernels.update(specs))
    return kernels
