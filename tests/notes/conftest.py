"""Running a note's script as a reader does: in a new process, from some other folder."""

import functools
import os
import subprocess
import sys

import pytest

from cutegemm.lab.folders import ROOT

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "CUTEGEMM_REQUIRE_GPU": "0"}


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """run(script, *args, gpu=False, cwd=None, **environment) -> CompletedProcess"""
    elsewhere = tmp_path_factory.mktemp("elsewhere")

    def run(script, *args, gpu=False, cwd=None, **environment):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": path, "PYTHON": sys.executable, "ENABLE_PROF": "0"}
        env |= ({} if gpu else NO_GPU) | environment
        command = [script] if str(script).endswith(".sh") else [sys.executable, script]
        return subprocess.run(
            [*command, *map(str, args)],
            cwd=cwd or elsewhere,
            env=env,
            capture_output=True,
            text=True,
            timeout=1800,
        )

    return run


@pytest.fixture(scope="session")
def run_once(run):
    """A script's run with no arguments and no GPU, shared by the tests that read it."""
    return functools.cache(lambda script: run(script))
