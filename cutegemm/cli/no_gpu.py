"""What `demo` and `bench` do without a Hopper GPU: plan each case and compile its kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text

from cutegemm.bench.calls import plan_for
from cutegemm.bench.case import Case
from cutegemm.bench.operands import TORCH_DTYPES, make_operands
from cutegemm.cli import CommandError
from cutegemm.cli.measuring import fail_if_gpu_required
from cutegemm.cli.terminal import progress, show
from cutegemm.kernels.parts.hardware import WARP
from cutegemm.kernels.quantize.spec import MAX_THREADS, QuantizeSpec
from cutegemm.ops.quantize import Quantize
from cutegemm.runtime.compiler import Binaries, compile_kernels
from cutegemm.runtime.local import local_device
from cutegemm.sass import COPIES, TENSOR_CORE, MachineCode


def explain_instead(suites: Mapping[str, Sequence[Case]], reason: str) -> None:
    """`reason` says why there is no GPU to run on."""
    explain_kernels(suites, reason)
    show(f"Not run, checked or timed: {reason}.")


def explain_kernels(suites: Mapping[str, Sequence[Case]], reason: str) -> list[Binaries]:
    """Show each case's plan and each kernel's machine code, and return the kernels."""
    fail_if_gpu_required(reason)
    plans = {case: _plan(case) for cases in suites.values() for case in cases}
    specs = list(dict.fromkeys(spec for _, spec in plans.values()))
    with progress(1) as begin:
        begin(f"compiling {len(specs)} kernels")
        compiled = compile_kernels(specs)
    for name, cases in suites.items():
        lines = (f"  {x}: {plans[x][0]} (kernel {1 + specs.index(plans[x][1])})" for x in cases)
        show(Text(name, "bold"), *lines, "")
    for number, (spec, binaries) in enumerate(zip(specs, compiled, strict=True), 1):
        main = next(code for code in binaries.machine_code() if "find_peaks" not in code.name)
        title = Text(f"kernel {number}, compiled for sm_90a", "bold")
        show(title, _describe(main, _shared_bytes(spec)), "")
    return compiled


def _plan(case: Case) -> tuple[str, Any]:
    """Return the plan in words, and the spec of its kernel."""
    if case.quantize:
        call = Quantize(make_operands(case, "meta").a, TORCH_DTYPES[case.dtype], case.quantize)
        spec, (*_, tiling), _ = call.plan(local_device())
        after = ", after a pass for the peak" * (case.quantize == "tensor")
        return f"{tiling.tiles} blocks of {tiling.lanes * tiling.levels} threads{after}", spec
    try:
        plan = plan_for(case, local_device())
    except ValueError as error:
        raise CommandError(str(error)) from None
    return str(plan), plan.spec.kernel


def _shared_bytes(spec: Any) -> int:
    """`quantize` takes a word for each warp's peak, where warps share a scale."""
    if isinstance(spec, QuantizeSpec):
        return 0 if spec.recipe == "1x128" else 4 * MAX_THREADS // WARP
    return spec.shared_bytes


def _describe(code: MachineCode, shared_bytes: int) -> str:
    def counted(families: Sequence[str]) -> str:
        return ", ".join(f"{n} {opcode}" for opcode, n in code.count(*families).items()) or "none"

    facts = {
        "registers": f"{code.registers} a thread at launch",
        "spills": f"yes, {code.stack_bytes} bytes of stack" if code.spills else "none",
        "shared memory": f"{shared_bytes:,} bytes",
        "instructions": len(code.instructions),
        "tensor cores": counted(TENSOR_CORE) + " (serialised)" * code.wgmma_serialised,
        "copies": counted(COPIES),
    }
    return "\n".join(f"  {name:<15}{value}" for name, value in facts.items())
