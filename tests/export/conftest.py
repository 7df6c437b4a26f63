"""A test that takes `gpu` runs twice: on the emulated driver, and on a Hopper GPU."""

import os
import shlex

import pytest
from emulated import EmulatedGpu

from cutegemm.export import table


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    return EmulatedGpu(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def emulated(driver, monkeypatch):
    """What is built during the test calls the emulated driver."""
    define = shlex.quote(f'-DCUTEGEMM_DRIVER="{driver.path}"')
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} {define} -Wall -Werror")
    monkeypatch.setattr(table, "fetch_kernels", driver.compile)
    driver.reset()
    yield driver
    if driver.errors:
        raise driver.errors[0]


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.hopper)])
def gpu(request):
    """The emulated GPU, or None for the real one."""
    return request.getfixturevalue("emulated") if request.param == "emulated" else None
