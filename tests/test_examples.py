"""Each example as a user runs it, with and without a GPU."""

import os
import re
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
    "hugging_face": ["42 calls of cutegemm, 0 left", "6 × transformer.h.*.mlp.c_fc"],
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
    others = "measuring", "perplexity", "parallel_training"  # which other folders' tests run
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == {*EXAMPLES, *others}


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


def python_in(page, heading=""):
    text = (ROOT / page).read_text(encoding="utf-8").partition(heading or "\n")[2]
    return re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]


def run_python(program):
    keywords = {"env": os.environ | NO_GPU, "cwd": ROOT, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, "-c", program], **keywords)
    assert result.returncode == 0, result.stderr


def test_the_readmes_example_runs_on_the_cpu():
    exact = "torch.nn.functional.gelu(x[:9].float() @ weight.float().T + bias)"
    run_python(f"{python_in('README.md')}\ntorch.testing.assert_close(y[:9], {exact}.bfloat16())")


def test_the_recipe_for_an_operator_works():
    run_python(
        "from cutegemm.ops.gemm import *\n"
        "from cutegemm.runtime.device import H100_SXM\n"
        f"{python_in('docs/kernel.md', '## A new operator')}\n"
        "x = torch.ones(8, 8).bfloat16()\n"
        "assert (SCALE_COLUMNS.call((x, x, 2 * x[0], None))[0] == 16).all()\n"
        "assert ScaleColumns(x, x, x[0]).plan(H100_SXM).spec.signature.loads[0].name == 'gamma'"
    )
