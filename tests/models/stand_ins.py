"""What lets the benchmark run on a CPU: tiny models, and a plain call in place of a CUDA graph."""

import contextlib
import dataclasses
import time
from unittest import mock

from cutegemm.backend import compiler, products
from cutegemm.bench.models.course import Trainer
from cutegemm.bench.models.entrant import Entrant
from cutegemm.bench.models.kernels import Launch
from cutegemm.bench.models.workloads import COURSE, OURS, WORKLOADS, Case
from tests.integration.logged import logged_calls


def _shrunk(name, cases, **config):
    workload = WORKLOADS[name]
    return dataclasses.replace(workload, config={**workload.config, **config}, cases=cases)


_LAYERS = {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 4}
TINY = {
    "gpt2": _shrunk(
        "gpt2", (Case("train", 2, 24),), **_LAYERS, vocab_size=131, bos_token_id=0, eos_token_id=0
    ),
    "llama": _shrunk(
        "llama",
        (Case("prefill", 1, 24), Case("decode", 3, 1, cached=9)),
        **_LAYERS,
        intermediate_size=256,
        num_key_value_heads=2,
        initializer_range=0.1,  # so that, as at full size, the layers outweigh their input
    ),
    "bert": _shrunk(
        "bert", (Case("long", 3, 24), Case("short", 3, 5)), **_LAYERS, intermediate_size=256
    ),
}
TINY_COURSE = dataclasses.replace(
    COURSE, config={**COURSE.config, "n_layer": 1, "n_embd": 64}, steps=40, batch=4, tokens=32
)


@contextlib.contextmanager
def kernels_on_the_cpu():
    """The backend takes CPU tensors, and its graphs are interpreted, with no kernel."""
    with (
        mock.patch.object(products, "unusable", lambda device: None),
        mock.patch.object(compiler, "compile_fx_inner", compiler._skip),
        logged_calls() as log,
    ):
        yield log


class CpuReplay:
    device = "cpu"
    peak_bytes = None

    def __init__(self, step):
        self._step = step
        with kernels_on_the_cpu():
            step()
            self.results = step()

    def time(self):
        start = time.perf_counter()
        with kernels_on_the_cpu():
            self._step()
        return time.perf_counter() - start

    def trace(self, steps, turn):
        with turn:
            return [Launch("a step", start, start + 0.5) for start in range(steps)]


class CpuEntrant(Entrant):
    replay_class = CpuReplay


class CpuTrainer(Trainer):
    device = "cpu"

    def train(self, course, contender):
        with kernels_on_the_cpu() as log:
            losses = super().train(course, contender)
        assert bool(log) == contender.startswith(OURS)
        return losses
