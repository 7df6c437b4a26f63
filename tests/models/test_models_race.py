import dataclasses
import os
import time

import pytest
import torch

from cutegemm.bench.models import summary, worker
from cutegemm.bench.models.course import measure_curves
from cutegemm.bench.models.kernels import CUBLAS, OUR_GEMM
from cutegemm.bench.models.race import Race
from cutegemm.bench.models.worker import Failure, Worker
from cutegemm.bench.models.workloads import AUTOTUNED, EAGER, FP8_ROWS, INDUCTOR, OURS, OURS_FP8
from tests.models.stand_ins import TINY, TINY_COURSE, CpuEntrant, CpuTrainer


def run(race):
    with race:
        race.check()
        race.time(rounds=3)
        race.profile()
    return race.rows


class Unreliable(CpuEntrant):
    """Nobody compiles. Ours is wrong when decoding, and Inductor dies after the first case."""

    def _build(self, contender, dtype):
        return super()._build(EAGER, dtype)

    def prepare(self, case):
        if case.name == "decode" and self._contender == OURS:
            self._network.model.layers[0].mlp.down_proj.weight.data *= 1.5
        if case.name == "prefill" and self._contender == AUTOTUNED:
            raise RuntimeError("no room")
        return super().prepare(case)

    def time(self, case):
        if case.name == "decode" and self._contender == INDUCTOR:
            os._exit(7)
        return super().time(case)


def test_a_failure_costs_only_its_own_result():
    workload = dataclasses.replace(TINY["llama"], contenders=(EAGER, INDUCTOR, AUTOTUNED, OURS))
    prefill, decode = (row.outcomes for row in run(Race(workload, Unreliable)))
    assert prefill[AUTOTUNED].failure == "RuntimeError: no room"
    assert decode[INDUCTOR].failure == "its process ended with status 7"
    assert "the error of output" in decode[OURS].failure
    assert summary.error_ratio(decode[OURS]) > 1.5
    assert [name for name, each in prefill.items() if each.seconds] == [EAGER, INDUCTOR, OURS]
    assert [name for name, each in decode.items() if each.seconds] == [EAGER, AUTOTUNED]


def test_the_backend_passes_the_checks_with_references_for_kernels():
    llama = TINY["llama"]
    workload = dataclasses.replace(llama, cases=llama.cases[1:], contenders=(EAGER, OURS, OURS_FP8))
    (row,) = run(Race(workload, CpuEntrant))
    assert [outcome.failure for outcome in row.outcomes.values()] == [None] * 3
    assert all(outcome.seconds and outcome.kernels for outcome in row.outcomes.values())
    assert row.outcomes[OURS_FP8].errors["output"] > 1.5 * row.outcomes[OURS].errors["output"]


@pytest.mark.sweep
def test_training_in_fp8_errs_as_its_imitation_does():
    config = {
        **TINY["llama"].config,
        "hidden_size": 256,
        "num_key_value_heads": 4,
        "vocab_size": 256,
    }
    fields = {"config": config, "cases": TINY["gpt2"].cases, "contenders": (EAGER, FP8_ROWS)}
    workload = dataclasses.replace(TINY["llama"], family="trained llama", **fields)
    (row,) = run(Race(workload, CpuEntrant))
    assert row.outcomes[FP8_ROWS].failure is None
    assert summary.error_ratio(row.outcomes[FP8_ROWS]) > 0.8


@pytest.mark.sweep
def test_training_through_the_backend_learns_the_text_as_eager_does():
    curves = measure_curves(TINY_COURSE, CpuTrainer)
    assert summary.follows_eager(curves)
    assert curves[OURS].losses[-1] < 0.9 * curves[OURS].losses[0]


class Sleeper:
    def sleep(self, seconds):
        time.sleep(seconds)


def test_a_worker_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(worker, "PATIENCE_SECONDS", 1.0)
    sleeper = Worker(Sleeper)
    assert sleeper.call("sleep", 600) == sleeper.call("sleep", 0) == Failure("no answer in 1 s")


@pytest.mark.hopper
def test_on_the_gpu_a_training_step_is_checked_timed_and_free_of_cublas():
    workload = dataclasses.replace(TINY["gpt2"], contenders=(EAGER, OURS))
    (row,) = run(Race(workload))
    eager, ours = row.outcomes.values()
    assert (eager.failure, ours.failure) == (None, None)
    assert ours.seconds and 0 < ours.peak_bytes < torch.cuda.mem_get_info()[1]
    assert summary.kernel_seconds(eager, CUBLAS) and not summary.kernel_seconds(eager, OUR_GEMM)
    assert summary.kernel_seconds(ours, OUR_GEMM) and not summary.kernel_seconds(ours, CUBLAS)
