"""torch.compile: around cuBLAS as it comes, and with Triton's GEMM templates in cuBLAS's place."""

import dataclasses
import functools
import logging
from typing import Any

import torch

from cutegemm.bench.case import Case
from cutegemm.bench.peers.cublas import written_out
from cutegemm.bench.ways import Repacking, Way

_TRITON_ONLY = {
    "max_autotune": True,
    "max_autotune_gemm_backends": "TRITON",
    "triton.enable_persistent_tma_matmul": True,
    "autotune_num_choices_displayed": 0,
    "max_autotune_report_choices_stats": False,
}


def fusing_ways(case: Case) -> dict[str, Way]:
    if not (case.residual or case.activation or case.quantize or case.dtype == "int8"):
        return {}  # nothing to fuse: it would make eager torch's one call
    return _compile(case, "torch.compile", {})


def triton_ways(case: Case) -> dict[str, Way]:
    if case.quantize:
        return {}  # no product, so no template
    # The tuner logs a traceback for each template that does not fit in shared memory.
    logging.getLogger("torch._inductor.select_algorithm").disabled = True
    return _compile(case, "max-autotune", _TRITON_ONLY)


def _compile(case: Case, label: str, options: dict[str, Any]) -> dict[str, Way]:
    def compiled(way: Way) -> Way:
        if isinstance(way, Repacking):
            return dataclasses.replace(way, run=compiled(way.run))
        return torch.compile(way, fullgraph=True, dynamic=False, options=options)

    _forget_other_cases(case)
    forms = written_out(case)
    return {
        f"{label}: {name}" if len(forms) > 1 else label: compiled(way)
        for name, way in forms.items()
    }


@functools.lru_cache(maxsize=1)
def _forget_other_cases(case: Case) -> None:
    """Dynamo compiles a function for only eight shapes, and checks each one's guards on a call."""
    torch.compiler.reset()
