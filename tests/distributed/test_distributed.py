"""DTensors, tensor parallelism and FSDP2 in real processes. A mesh's shape names its group."""

import os
import re
import subprocess
import sys

import pytest

from tests.distributed import models, operators
from tests.distributed.cases import CASES
from tests.distributed.ranks import ENVIRONMENT, ROOT, run_checks

RULES = [(operators.rules, name) for name in CASES]
BEHAVIOUR = [
    (operators.the_bias_is_added_once,),
    (operators.the_mean_loss_is_a_number,),
    (operators.second_derivatives,),
    (operators.autocast_and_inference,),
    (operators.writes_before_the_backward_pass,),
    (operators.refusals,),
    (operators.parallel_layers,),
]
DEFAULT = {
    (2,): [
        *RULES,
        *BEHAVIOUR,
        (operators.collectives, None, False),
        (operators.collectives, "relu", False),
        (models.tensor_parallel, True, False),
        (models.tensor_parallel, False, True),
        (models.compiled_calls, "linear", "k", False),
    ],
    (4,): [(operators.rules, name) for name in ("linear", "two groups")],  # with empty shards
    (2, 2): [(models.fully_sharded, False)],
}
EVERYWHERE = [
    *RULES,
    *((operators.any_placements, name, 6) for name in CASES),
    *((models.fully_sharded, first) for first in (True, False)),
]
SWEEP = {
    (2,): [
        *((operators.collectives, activation, True) for activation in (None, "relu")),
        *((models.compiled_model, x, y, x != y) for x in (False, True) for y in (False, True)),
        (models.compiled_calls, "gelu", "nk", False),
        (models.compiled_calls, "linear", "mk", True),
        (models.compiled_calls, "attention", "h", False),
        (models.compiled_calls, "mean loss", "m", False),
    ],
    (4,): [*EVERYWHERE, *BEHAVIOUR, (models.tensor_parallel, False, True)],
    (2, 2): EVERYWHERE,
}


def assert_all_pass(groups, device="cpu"):
    failed, errors = run_checks(groups, device)
    assert not failed, f"{failed}\n{errors}"


def test_ranks_agree_with_one_process():
    assert_all_pass(DEFAULT)


@pytest.mark.sweep
@pytest.mark.parametrize("shape", SWEEP, ids=str)
def test_more_placements_and_models(shape):
    assert_all_pass({shape: SWEEP[shape]})


@pytest.mark.hopper
def test_two_processes_on_one_gpu():
    assert_all_pass({(2,): [(operators.parallel_layers,)]}, "cuda")


@pytest.mark.sweep
def test_the_example_trains_as_one_process_does():
    def losses(ranks, sharing):
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        command += ["examples/parallel_training.py", f"--tensor-parallel={sharing}", "--steps=4"]
        no_gpu = {"CUDA_VISIBLE_DEVICES": "", "CUTEGEMM_REQUIRE_GPU": "0"}
        environment = os.environ | ENVIRONMENT | no_gpu
        done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0 and "12 of 12 linear layers" in done.stdout, done.stderr
        return [float(x) for x in re.findall(r"loss (\S+)", done.stdout)]

    alone = losses(1, 1)
    assert alone[-1] < alone[0] - 0.5
    assert losses(4, 2) == pytest.approx(alone, rel=2**-8)  # one rounding to bfloat16
