"""What the scripts need of a kernel in either language: a plan of its launch, and a report."""

import os
import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from cutegemm.gpu import gpu_required, missing_gpu
from cutegemm.lab import report
from cutegemm.lab.kernel import Kernel, Prediction
from cutegemm.lab.note import AnyNote, AnySpec, LabError
from cutegemm.lab.options import Options
from cutegemm.lab.script import explain_case


class Call(NamedTuple):
    """One launch. The options are the compiler's, such as the number of warps."""

    kernel: Any
    blocks: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]


Plan = Callable[[AnySpec, Any, int], Call]  # takes a spec, its tensors and the number of SMs


class TileKernel(Kernel):
    def __init__(self, note: AnyNote, source: str | Path, plan: Plan) -> None:
        super().__init__(note, Path(source).resolve(), None)
        self.plan = plan

    @abstractmethod
    def decisions(self, spec: AnySpec) -> Prediction:
        """What the compiler chose, by label."""

    def call_without_data(self, spec: AnySpec) -> Call:
        """The launch on tensors that have only a type and a shape, which is enough to compile."""
        tensors = {
            name: each and torch.empty(each.shape, dtype=each.dtype, device="meta")
            for name, each in spec.case.placeholders(dynamic=False).items()
        }
        return self.plan(spec, SimpleNamespace(**tensors), 1)

    def explain(self, specs: Sequence[AnySpec], why_not_run: str | None = None) -> None:
        """Say what the compiler made of each case, and then why that is all, if it is."""
        try:
            for spec in specs:
                explain_case(self, spec)
                report.figures(f"{self.language} decided:", self.decisions(spec))
        except LabError as error:
            sys.exit(f"error: {error}")
        if why_not_run:
            print(f"The kernel was compiled but not run: {why_not_run}.")
            report.summary(0, 0)


def lacks_gpu(options: Options) -> str | None:
    """Why a script that is to check its cases must do without a GPU, if it must and may."""
    if options.listing or os.environ.get("ENABLE_PROF") == "1" or gpu_required():
        return None
    return missing_gpu()
