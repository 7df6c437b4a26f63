"""Each example as a user runs it, with and without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "CUTEGEMM_REQUIRE_GPU": "0"}
NOT_RUN = "Not run, checked or timed"

# What each prints on any machine.
EXAMPLES = {
    "mlp_stages": [
        "aten.addmm(",
        "cutegemm.gated_linear(",
        "cutegemm.scaled_gemm(",
        "Plans in FP8",
    ],
    "hugging_face": ["25 calls of cutegemm, 0 left", "6 × transformer.h.*.mlp.c_fc"],
    "custom_activation": ["Compiled 1 kernel"],
}


def run(name, *arguments, **environment):
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    return subprocess.run(
        [sys.executable, ROOT / "examples" / f"{name}.py", *arguments],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
    )


def output_of(name, *arguments, **environment):
    result = run(name, *arguments, **environment)
    assert result.returncode == 0, result.stderr
    for expected in EXAMPLES[name]:
        assert expected in result.stdout
    return result.stdout


def test_every_example_is_listed():
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == {*EXAMPLES, "measuring"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_without_a_gpu(name):
    output = output_of(name, **NO_GPU)
    assert NOT_RUN in output and "error against" not in output


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_gpu_can_be_required(name):
    result = run(name, **NO_GPU | {"CUTEGEMM_REQUIRE_GPU": "1"})
    assert result.returncode == 1 and "CUTEGEMM_REQUIRE_GPU=1, but" in result.stderr


@pytest.mark.hopper
@pytest.mark.parametrize("name", EXAMPLES)
def test_on_the_gpu(name):
    output = output_of(name, *["--random"] * (name == "hugging_face"))
    assert NOT_RUN not in output and "error against float32" in output
