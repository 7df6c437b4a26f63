"""What a note's script does when it is run: check and time its cases, or emulate them."""

import faulthandler
import functools
import os
import sys
from collections.abc import Sequence

import torch

from cutegemm.gpu import gpu_required, missing_gpu
from cutegemm.lab import report
from cutegemm.lab.emulation import check_emulated, counted
from cutegemm.lab.kernel import HOPPER_ARCH, Kernel
from cutegemm.lab.listing import print_listings
from cutegemm.lab.note import AnySpec, LabError
from cutegemm.lab.operands import Verdict, check, make_operands
from cutegemm.lab.options import capability, parse_options
from cutegemm.lab.timing import FLOOR, time_beside_peer
from cutegemm.sass import read_machine_code

FIRST_FP8_CAPABILITY = 89

_machine_code = functools.cache(read_machine_code)  # cases share builds, which never change


def main(kernel: Kernel, argv: Sequence[str] | None = None) -> None:
    """Run a note's script and exit: with status 1 if a case failed or could not be built."""
    options = parse_options(kernel.note, argv)
    no_gpu = missing_gpu(hopper=kernel.note.hopper)
    profiled = os.environ.get("ENABLE_PROF") == "1"
    if sys.stderr is sys.__stderr__:
        faulthandler.enable()  # if a layout crashes the DSL's compiler, say on which line
    try:
        if options.arch or options.emulate:
            kernel.arch = options.arch or HOPPER_ARCH
        elif no_gpu and gpu_required() and not options.listing:
            raise LabError(f"CUTEGEMM_REQUIRE_GPU=1, but {no_gpu}")
        specs = supported(options.specs, kernel.arch)
        kernel.binaries(specs)
        if options.listing:
            print_listings(kernel, specs, options.listing)
        elif options.arch or (no_gpu and profiled):
            explain(kernel, specs, "--arch only compiles" if options.arch else str(no_gpu))
        elif no_gpu or options.emulate:
            passed = [emulate_case(kernel, spec, options.exact_shape) for spec in specs]
            print(f"The cases were emulated on the CPU, and not timed: {no_gpu or '--emulate'}.")
            _conclude(passed)
        elif profiled:
            launch_for_profiler(kernel, specs)
        else:
            _conclude([run_case(kernel, spec, options.timed) for spec in specs])
    except LabError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # as after `--ptx | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _conclude(passed: list[bool]) -> None:
    report.summary(passed.count(True), passed.count(False))
    sys.exit(0 if all(passed) else 1)


def supported(specs: Sequence[AnySpec], arch: str) -> list[AnySpec]:
    """The cases that `arch` has tensor cores for. The others are reported as skipped."""
    kept = []
    for spec in specs:
        if spec.case.dtype.itemsize == 1 and capability(arch) < FIRST_FP8_CAPABILITY:
            report.shape(spec.case)
            report.detail(f"{spec}\nSkipped: {arch} has no FP8 tensor cores.")
        else:
            kept.append(spec)
    return kept


def run_case(kernel: Kernel, spec: AnySpec, timed: bool) -> bool:
    """Check one case and, if it is right, time it."""
    case, launch = spec.case, kernel.load(spec)
    report.shape(case)
    try:
        operands = make_operands(case)
        verdict = check(launch, case, operands)
    except RuntimeError as error:  # a refused launch, or a fault on the device
        verdict = Verdict(passed=False, remark=str(error).strip())
    report.result(verdict)
    report.detail(str(spec))
    if verdict.remark:
        report.detail(verdict.remark)
    if verdict.passed and timed:
        timings, peer = time_beside_peer({kernel.language: launch}, case, operands)
        report.times(case, timings[kernel.language], peer, timings[peer])
        if FLOOR in timings:
            report.floor(case, timings[kernel.language], timings[FLOOR])
    return verdict.passed


def launch_for_profiler(kernel: Kernel, specs: Sequence[AnySpec]) -> None:
    """Launch each case once. `ncu --profile-from-start off` sees these launches and no others."""
    for spec in specs:
        launch, operands = kernel.load(spec), make_operands(spec.case)
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            launch(operands)
            torch.cuda.synchronize()
        report.shape(spec.case)
        report.detail(f"{spec}\nLaunched once and not checked (ENABLE_PROF=1).")


def emulate_case(kernel: Kernel, spec: AnySpec, exact_shape: bool) -> bool:
    """Explain one case, and check it, or a smaller one like it, in the emulator."""
    explain_case(kernel, spec)
    small = spec if exact_shape else kernel.note.shrunk(spec)
    if small.case.shape != spec.case.shape:
        report.detail("That is too large to emulate, so the same kernel gets this shape:")
        report.shape(small.case)
    verdict, run = check_emulated(kernel, small)
    report.result(verdict)
    if verdict.remark:
        report.detail(verdict.remark)
    if run is not None:
        report.figures("Counted in the emulator:", counted(run.counts))
    return verdict.passed


def explain(kernel: Kernel, specs: Sequence[AnySpec], why_not_run: str) -> None:
    for spec in specs:
        explain_case(kernel, spec)
    print(f"The kernel was compiled but not run: {why_not_run}.")
    report.summary(0, 0)


def explain_case(kernel: Kernel, spec: AnySpec) -> None:
    """Say what the compiler made of a case, and what its layouts imply."""
    report.shape(spec.case)
    report.detail(str(spec))
    try:
        kernels = _machine_code(kernel.binary(spec))
    except RuntimeError as error:
        raise LabError(str(error)) from error
    for code in kernels:
        report.machine_code(code, kernel.arch)
    report.figures(f"From the layouts in {kernel.predictor.source.name}:", kernel.predict(spec))
