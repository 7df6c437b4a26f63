"""Time every step of the notes beside cuBLAS: `python -m cutegemm.lab.ladder`."""

import argparse
import importlib.metadata
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from cutegemm.gpu import gpu_required, missing_gpu
from cutegemm.lab import ladder_results, report
from cutegemm.lab.cpp import build_jobs
from cutegemm.lab.folders import ROOT, kernel_scripts, note_folders
from cutegemm.lab.gemm import Case
from cutegemm.lab.kernel import Kernel, import_kernel
from cutegemm.lab.ladder_results import Results
from cutegemm.lab.note import LabError, Spec
from cutegemm.lab.nvcc import nvcc_release
from cutegemm.lab.operands import check, make_operands
from cutegemm.lab.timing import time_beside_peer

PROBLEM = Case(4096, 4096, 4096, torch.bfloat16)
ROUNDS = 31
OTHER_LANGUAGES = {  # each one's packages, by the names under which the results list them
    "triton": {"Triton": "triton"},
    "cutile": {"cuTile": "cuda-tile", "tileiras": "nvidia-cuda-tileiras"},
}


@dataclass(frozen=True)
class Step:
    note: str
    label: str
    spec: Spec
    kernels: dict[str, Kernel]  # by language: "cpp" and "dsl", or one of OTHER_LANGUAGES

    def name(self, language: str) -> str:
        return f"{self.note}: {self.label} ({language})"


def find_steps(root: Path = ROOT, without: Collection[str] = ()) -> list[Step]:
    """The steps that the notes declare, in reading order, but for those in some languages."""
    steps = []
    for folder in note_folders(root):
        if not (folder / "profile.sh").is_file():  # the note launches no kernel
            continue
        paths = kernel_scripts(folder)
        for languages in (("cpp", "dsl"), *((x,) for x in OTHER_LANGUAGES if x not in without)):
            if kernels := {x: import_kernel(paths[x]) for x in languages if x in paths}:
                steps += _steps_of(folder.name, kernels)
    if not steps:
        raise LabError(f"There are no notes in {root}: run the ladder from a checkout.")
    return steps


def _steps_of(name: str, kernels: dict[str, Kernel]) -> list[Step]:
    """The steps of the `Note` that these kernels share."""
    note = next(iter(kernels.values())).note
    cases = [case for case in note.cases if isinstance(case, Case) and _is_the_problem(case)]
    if note.ladder and not cases:
        raise LabError(f"{name} has ladder steps but no plain bf16 case at 4096³")
    return [
        Step(name, label, note.spec(cases[0], flags), kernels)
        for label, flags in note.ladder.items()
    ]


def build(steps: Sequence[Step]) -> None:
    """Run nvcc in the background, and the others here: one thread alone may enter the DSL."""
    jobs = [(language, step) for step in steps for language in step.kernels]
    with ThreadPoolExecutor(build_jobs()) as pool:
        builds = [pool.submit(step.kernels[x].binary, step.spec) for x, step in jobs if x == "cpp"]
        for language, step in jobs:
            if language != "cpp":
                step.kernels[language].binary(step.spec)
        for each in builds:
            each.result()


def measure(steps: Sequence[Step]) -> Results:
    """Check every kernel, then time them all and cuBLAS in the same shuffled rounds."""
    operands, launches, faults = make_operands(PROBLEM), {}, []
    for step in steps:
        for language, kernel in step.kernels.items():
            launch = launches[step.name(language)] = kernel.load(step.spec)
            if not (verdict := check(launch, PROBLEM, operands)).passed:
                faults.append(f"{step.name(language)}: Failed. {verdict.remark}")
    if faults:
        raise LabError("a wrong kernel gets no time\n" + "\n".join(faults))
    timings, peer = time_beside_peer(launches, PROBLEM, operands, ROUNDS)
    return {
        "format": ladder_results.FORMAT,
        "gpu": torch.cuda.get_device_name(),
        "software": {
            "torch": str(torch.__version__),
            "CuTe DSL": importlib.metadata.version("nvidia-cutlass-dsl"),
            "nvcc": nvcc_release(),
            **{
                name: importlib.metadata.version(package)
                for step in steps
                for language in step.kernels
                for name, package in OTHER_LANGUAGES.get(language, {}).items()
            },
        },
        "shape": list(PROBLEM.shape),
        "type": "bf16",
        "cublas": asdict(timings[peer]),
        "steps": [
            {
                "note": step.note,
                "label": step.label,
                **{language: asdict(timings[step.name(language)]) for language in step.kernels},
            }
            for step in steps
        ],
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m cutegemm.lab.ladder",
        description="Time every step of the notes at 4096³ beside cuBLAS, and draw the chart.",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=ROOT / "docs",
        metavar="DIR",
        help="the folder whose ladder.json and ladder.svg are replaced (default: docs)",
    )
    parser.add_argument(
        "--without",
        nargs="+",
        default=(),
        choices=OTHER_LANGUAGES,
        help="leave out the steps in these languages",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--build-only", action="store_true", help="compile the steps; run nothing")
    mode.add_argument("--redraw", action="store_true", help="draw the stored results; run nothing")
    args = parser.parse_args(argv)
    if args.output.exists() and not args.output.is_dir():
        parser.error(f"--output takes a folder, and {args.output} is a file")
    try:
        results = (
            ladder_results.read(args.output)
            if args.redraw
            else _climb(args.build_only, args.without)
        )
        if results is not None:
            print(ladder_results.table(results))
            print("Wrote", *ladder_results.write(results, args.output))
    except (LabError, OSError) as error:
        sys.exit(f"error: {error}")


def _climb(build_only: bool, without: Collection[str]) -> Results | None:
    steps, no_gpu = find_steps(without=without), missing_gpu(hopper=False)
    if no_gpu and gpu_required():
        raise LabError(f"CUTEGEMM_REQUIRE_GPU=1, but {no_gpu}")
    if not no_gpu and (no_hopper := missing_gpu()):
        report.detail(f"Leaving out the Hopper notes: {no_hopper}.")
        steps = [step for step in steps if not any(x.note.hopper for x in step.kernels.values())]
    build(steps)
    if no_gpu or build_only:
        reason = "--build-only" if build_only else no_gpu
        print(f"{len(steps)} steps were compiled but not run: {reason}.")
        return None
    return measure(steps)


def _is_the_problem(case: Case) -> bool:
    bare = replace(case, b_dtype=None, out_dtype=None, settings={}, tolerance=PROBLEM.tolerance)
    return bare == PROBLEM and case.types == PROBLEM.types


if __name__ == "__main__":
    main()
