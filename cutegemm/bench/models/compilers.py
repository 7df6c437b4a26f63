"""What each contender does to a model's forward function."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from cutegemm.bench.models.networks import Compiler
from cutegemm.bench.models.workloads import (
    AUTOTUNED,
    EAGER,
    FLOAT32,
    FP8_TRAINING,
    INDUCTOR,
    OURS,
    OURS_FP8,
)

# None of them makes CUDA graphs of its own: the benchmark captures every contender alike.
_SETTINGS: Mapping[str, Mapping[str, Any]] = {
    INDUCTOR: {},
    AUTOTUNED: {"mode": "max-autotune-no-cudagraphs"},
    OURS: {"backend": "cutegemm"},
    OURS_FP8: {"backend": "cutegemm", "options": {"quantize": "fp8"}},
    **{
        name: {"backend": "cutegemm", "options": {"fp8_training": scaling}}
        for name, scaling in FP8_TRAINING.items()
    },
}


def compiler(contender: str) -> Compiler:
    if contender in (EAGER, FLOAT32):
        return lambda forward: forward
    return functools.partial(torch.compile, fullgraph=True, dynamic=False, **_SETTINGS[contender])
