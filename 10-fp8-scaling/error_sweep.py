"""Measure the accumulator's error against K, beside cuBLAS's. It needs a Hopper GPU."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import argparse
import json
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import accumulator
import torch
from cutedsl_fp8_scaling import KERNEL
from fp8_scaling import E4M3
from torch import Tensor

from cutegemm.files import write_atomically
from cutegemm.gpu import missing_gpu
from cutegemm.lab.operands import SEED, Launch, Operands
from cutegemm.lab.scaling import Scaled, quantise, scaled_mm

FORMAT = 1
SIDE = 2048  # M and N: enough tiles that cuBLAS has no cause to split K
DEPTHS = [128 << doublings for doublings in range(9)]
CASE = lab.Case(SIDE, SIDE, 128, E4M3, out_dtype=torch.bfloat16, c=True, recipe="tensor")
CORNER = 32  # the rows and columns that the model computes too


def sums(launch: Launch, a: Tensor, b: Tensor) -> Tensor:
    """The kernel's sums to 16 bits, though it writes bf16: a second launch, which is given the
    first one's output to subtract, writes what the rounding lost."""
    zero, high, low = torch.zeros(3, len(a), len(b), dtype=torch.bfloat16, device=a.device)
    one = torch.ones(1, device=a.device)
    launch(Operands(a, b, zero, None, high, scale_a=one, scale_b=one))
    launch(Operands(a, b, -high, None, low, scale_a=one, scale_b=one))
    return high.double() + low.double()


def measure(
    a: Tensor, b: Tensor, narrow: Launch, promoted: Launch
) -> tuple[dict[str, float], bool]:
    """Each way's relative L2 error in %, and whether the model has the narrow sums' very bits."""
    case, one = replace(CASE, k=a.shape[1]), torch.ones(1, 1, device=a.device)
    found = {"narrow": sums(narrow, a, b), "promoted": sums(promoted, a, b)}
    for name, fast in (("cuBLAS, fast", True), ("cuBLAS", False)):
        found[name] = scaled_mm(case, Scaled(a, one), Scaled(b, one), torch.float32, fast)()
    exact = a.double() @ b.double().T
    errors = {name: 100 * ((x - exact).norm() / exact.norm()).item() for name, x in found.items()}
    modelled = accumulator.multiply(a[:CORNER].cpu(), b[:CORNER].cpu(), promote=False)
    return errors, torch.equal(modelled.double(), found["narrow"][:CORNER, :CORNER].cpu())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, metavar="FILE", help="keep the errors, as JSON")
    output = parser.parse_args().output
    if output and output.exists():
        parser.error(f"{output} exists: delete it, or give another name")
    if reason := missing_gpu():
        sys.exit(f"error: there is nothing to measure on: {reason}. accumulator.py needs no GPU.")

    narrow, promoted = (KERNEL.load(KERNEL.note.spec(CASE, {"promote": p})) for p in (False, True))
    torch.manual_seed(SEED)
    percent: dict[str, dict[int, dict[str, float]]] = {"normal": {}, "positive": {}}
    for inputs, rows in percent.items():
        for k in DEPTHS:
            drawn = torch.randn(2, SIDE, k, device="cuda")
            drawn = drawn.abs() if inputs == "positive" else drawn
            a, b = (quantise(x, E4M3, (SIDE, k)).values for x in drawn)
            errors, same = measure(a, b, narrow, promoted)
            rows[k] = {name: float(f"{error:.3g}") for name, error in errors.items()}
            cells = [f"{name} {error:.3f}%" for name, error in errors.items()]
            cells.append(f"the model's bits {'match' if same else 'DIFFER'}")
            print(f"{inputs:8} K={k:<6}", "; ".join(cells), flush=True)
    if output:
        software = f"torch {torch.__version__}, CuTe DSL {version('nvidia-cutlass-dsl')}"
        machine = f"{torch.cuda.get_device_name()}, {software}"
        text = json.dumps({"format": FORMAT, "machine": machine, "percent": percent})
        try:
            write_atomically(output, (text.replace("}, ", "},\n") + "\n").encode())
        except OSError as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
