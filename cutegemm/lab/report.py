"""The lines that a note's script prints."""

import textwrap
from collections import Counter

from cutegemm.bench.timer import Timing
from cutegemm.lab.case import BaseCase
from cutegemm.lab.kernel import Prediction
from cutegemm.lab.operands import Verdict
from cutegemm.sass import COPIES, TENSOR_CORE, MachineCode

WIDTH = 100


def banner(text: str) -> None:
    print(f" {text} ".center(WIDTH, "-"), flush=True)


def detail(text: str) -> None:
    print(textwrap.indent(text, "  "), flush=True)


def shape(case: BaseCase) -> None:
    banner(case.title)


def result(verdict: Verdict) -> None:
    banner(
        f"Result: {'Success' if verdict.passed else 'Failed'}, Max diff = {verdict.max_diff:.5f}, "
        f"Mean diff = {verdict.mean_diff:.5f}, RE = {verdict.relative_error:.2%}"
    )


def summary(succeeded: int, failed: int) -> None:
    banner(f"Summary: {succeeded} Succeed, {failed} Failed")


def times(case: BaseCase, ours: Timing, peer: str, theirs: Timing) -> None:
    def speed(timing: Timing) -> str:
        rate = case.flops / timing.seconds / 1e12
        return f"{timing.seconds * 1e6:.2f} µs" + (f" ({rate:.1f} TFLOP/s)" if rate >= 1 else "")

    ratio = theirs.seconds / ours.seconds
    detail(f"Time: {speed(ours)}; {peer}: {speed(theirs)}; {ratio:.2f}x its speed")


def floor(case: BaseCase, ours: Timing, copy: Timing) -> None:
    rate = case.floor_bytes / copy.seconds / 1e12
    detail(
        f"Floor: {copy.seconds * 1e6:.2f} µs for a copy of the same bytes ({rate:.2f} TB/s); "
        f"{copy.seconds / ours.seconds:.0%} of its speed"
    )


def machine_code(code: MachineCode, arch: str) -> None:
    spills = f"spills to {code.stack_bytes} bytes of stack" if code.spills else "no spills"
    length = sum(instruction != "NOP" for instruction in code.instructions)  # NOPs pad the end
    detail(
        f"Compiled for {arch}: {length} instructions, {code.registers} registers, "
        f"{spills}, {code.static_shared_bytes} bytes of static shared memory"
    )
    detail(f"  Tensor cores: {_listing(code.count(*TENSOR_CORE))}")
    detail(f"  Copies: {_listing(code.count(*COPIES))}")
    if code.wgmma_serialised:
        detail("  The compiler serialised the wgmma instructions: each waits for the one before.")


def figures(heading: str, by_label: Prediction) -> None:
    if by_label:
        detail(heading)
    for label, value in by_label.items():
        text = value if isinstance(value, str) else number(value)
        if "\n" in text:
            detail(f"  {label}:\n{textwrap.indent(text, '    ')}")
        else:
            detail(f"  {label}: {text}")


def number(value: float) -> str:
    return f"{value:,.0f}" if value == round(value) else f"{value:,.2f}"


def _listing(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {opcode}" for opcode, count in sorted(counts.items())) or "none"
