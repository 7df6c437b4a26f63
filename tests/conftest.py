"""Tests marked `gpu` or `hopper` skip without one, or fail under CUTEGEMM_REQUIRE_GPU=1."""

import pytest
import torch
from hypothesis import settings

from cutegemm.gpu import gpu_required, missing_gpu

NO_GPU = "no GPU: "

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def settable_backend_flags():
    """Importing torch's OpInfo samples freezes `torch.backends` for the tests that come after."""
    with torch.backends.__allow_nonbracketed_mutation():
        yield


def pytest_runtest_setup(item):
    hopper = item.get_closest_marker("hopper") is not None
    if not hopper and item.get_closest_marker("gpu") is None:
        return
    if reason := missing_gpu(hopper=hopper):
        if gpu_required():
            pytest.fail(f"CUTEGEMM_REQUIRE_GPU=1, but {reason}", pytrace=False)
        pytest.skip(NO_GPU + reason)


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    count = sum(NO_GPU in str(report.longrepr) for report in skipped)
    terminalreporter.write_line(f"{count} tests skipped for want of a GPU")
