"""torch.compile: around cuBLAS as it comes, and with Triton's GEMM templates in cuBLAS's place."""

import functools
import logging
from typing import Any

import torch

from cutegemm.bench.case import Case
from cutegemm.bench.operands import Way
from cutegemm.bench.peers.cublas import eager

_TRITON_ONLY = {
    "max_autotune": True,
    "max_autotune_gemm_backends": "TRITON",
    "triton.enable_persistent_tma_matmul": True,
    "autotune_num_choices_displayed": 0,
    "max_autotune_report_choices_stats": False,
}


def fusing_ways(case: Case) -> dict[str, Way]:
    if not (case.residual or case.activation):
        return {}  # nothing to fuse: it would make eager torch's one cuBLAS call
    return {"torch.compile": _compile(case, {})}


def triton_ways(case: Case) -> dict[str, Way]:
    # The tuner logs a traceback for each template that does not fit in shared memory.
    logging.getLogger("torch._inductor.select_algorithm").disabled = True
    return {"max-autotune": _compile(case, _TRITON_ONLY)}


def _compile(case: Case, options: dict[str, Any]) -> Way:
    _forget_other_cases(case)
    compiled = torch.compile(eager, fullgraph=True, dynamic=False, options=options)
    return lambda operands: compiled(operands, case.activation)


@functools.lru_cache(maxsize=1)
def _forget_other_cases(case: Case) -> None:
    """Dynamo compiles a function for only eight shapes, and checks each one's guards on a call."""
    torch.compiler.reset()
