"""Check a note's kernel in the emulator, and say what it did there."""

from dataclasses import replace
from typing import Any

from cutegemm.emulator import Counts, Run, isolated
from cutegemm.lab import counters
from cutegemm.lab.case import BaseCase
from cutegemm.lab.kernel import Emulate, Kernel
from cutegemm.lab.note import AnySpec
from cutegemm.lab.operands import Verdict, check, make_operands


def emulate(function: Emulate, x: Any) -> Run:
    """Run on copies of the operands that lie far apart, and bring the output back."""
    copies = {name: isolated(tensor) for name, tensor in vars(x).items() if tensor is not None}
    run = function(replace(x, **copies))
    x.out.copy_(copies["out"])
    return run


def check_emulated(kernel: Kernel, spec: AnySpec) -> tuple[Verdict, Run | None]:
    """The verdict on a case, and its run unless that ended in a fault."""
    function, runs = kernel.emulator(spec), []
    operands = make_operands(spec.case, device="cpu")
    try:
        verdict = check(lambda x: runs.append(emulate(function, x)), spec.case, operands)
    except RuntimeError as error:  # a fault, or a launch that the host code refused
        return Verdict(passed=False, remark=str(error).strip()), None
    if not verdict.passed:
        remarks = [str(verdict.remark), *_clues(spec.case, runs[0])]
        verdict = replace(verdict, remark="\n".join(remarks))
    return verdict, runs[0]


def counted(counts: Counts) -> dict[str, float]:
    """The counts that are not zero for want of such instructions, under the predictions' labels."""
    found: dict[str, float] = {}
    for name, label, traffic in (
        ("load", counters.LOAD_SECTORS, counts.global_loads),
        ("store", counters.STORE_SECTORS, counts.global_stores),
    ):
        if traffic.requests:
            found[f"global {name} requests"] = traffic.requests
            found[label] = traffic.sectors / traffic.requests
    if counts.shared_loads.requests:
        found[counters.SHARED_LOAD_CONFLICTS] = counts.shared_loads.conflicts
    if counts.shared_stores.requests:
        found[counters.SHARED_STORE_CONFLICTS] = counts.shared_stores.conflicts
    if counts.tma_load_bytes:
        found["bytes that TMA loaded"] = counts.tma_load_bytes
    return found


def _clues(case: BaseCase, run: Run) -> list[str]:
    done, needed = run.counts.multiply_adds, case.flops // 2
    short = f"The tensor cores did {done:,} multiply-adds, and the product has {needed:,}."
    return [short] * (case.uses_tensor_cores and done < needed) + run.clues
