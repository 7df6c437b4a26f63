"""Compile, launch and interpret this note's Triton kernels."""

import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tile_kernel import TileKernel, lacks_gpu

from cutegemm import lab
from cutegemm.emulator.launch import MAX_SHARED_BYTES
from cutegemm.lab import report
from cutegemm.lab.kernel import EMULATED_SM_COUNT, sm_count
from cutegemm.lab.note import AnySpec, LabError
from cutegemm.lab.operands import Launch, check
from cutegemm.lab.options import Options, parse_options

try:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type
except ModuleNotFoundError:
    sys.exit("error: Triton is not installed. Run: pip install triton")

LAYOUT = re.compile(r"^(#\w+) = #ttg\.((?:blocked|nvidia_mma|nvmma_shared)<.*)$", re.MULTILINE)


class Triton(TileKernel):
    language = "Triton"

    def load(self, spec: AnySpec, multiprocessors: int | None = None) -> Launch:
        count = multiprocessors or sm_count()

        def launch(x: Any) -> None:
            kernel, blocks, arguments, options = self.plan(spec, x, count)
            kernel[(blocks,)](*arguments, **options)

        return launch

    def binary(self, spec: AnySpec) -> Path:
        compiled = self.compile(spec)
        return Path(compiled.metadata_group[f"{compiled.name}.cubin"])

    def compile(self, spec: AnySpec) -> Any:
        """What a launch would compile, but with no GPU. Triton keeps it in its own cache."""
        kernel, _, arguments, options = self.call_without_data(spec)
        types, constants, facts = {}, {}, {}
        for parameter, value in zip(kernel.params, arguments, strict=True):
            # A launch specialises on None, on 1, and on addresses and integers that 16 divides.
            if parameter.is_constexpr or value is None or (isinstance(value, int) and value == 1):
                types[parameter.name], constants[parameter.name] = "constexpr", value
                continue
            types[parameter.name] = mangle_type(value)
            if torch.is_tensor(value) or (isinstance(value, int) and value % 16 == 0):
                facts[(parameter.num,)] = [["tt.divisibility", 16]]
        source = triton.compiler.ASTSource(kernel, types, constants, facts)
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), options)
        if (shared := compiled.metadata.shared) > MAX_SHARED_BYTES:
            raise LabError(
                f"Triton wants {shared:,} bytes of shared memory, and a block may have "
                f"{MAX_SHARED_BYTES:,}: lower --stages"
            )
        return compiled

    def decisions(self, spec: AnySpec) -> dict[str, float | str]:
        """The block, and the layouts that the compiler gave the tiles in its TritonGPU IR."""
        compiled = self.compile(spec)
        layouts = LAYOUT.findall(compiled.asm["ttgir"])
        return {
            "threads": 32 * compiled.metadata.num_warps,
            "bytes of dynamic shared memory": compiled.metadata.shared,
            **dict(layouts),
        }


def main(kernel: Triton) -> None:
    """As `lab.main`, but with Triton's interpreter in the emulator's place."""
    options = parse_options(kernel.note, None)
    if interpreting():
        if options.listing or options.arch:
            sys.exit("error: Triton's interpreter compiles nothing: unset TRITON_INTERPRET")
        interpret(kernel, options)
    elif options.arch and not options.listing:
        kernel.explain(options.specs, "--arch only compiles")
    elif options.emulate or lacks_gpu(options):
        kernel.explain(options.specs)
        restart_in_interpreter()
    else:
        lab.main(kernel)


def interpret(kernel: Triton, options: Options) -> None:
    """Check each case on the CPU, in fp16 because the interpreter cannot multiply bf16."""
    passed = []
    for spec in options.specs:
        small = spec if options.exact_shape else kernel.note.shrunk(spec)
        small = replace(small, case=replace(small.case, dtype=torch.float16))
        report.shape(small.case)
        launch = kernel.load(small, EMULATED_SM_COUNT)
        verdict = check(launch, small.case, small.case.operands("cpu"))
        report.result(verdict)
        report.detail("\n".join(filter(None, [str(small), verdict.remark])))
        passed.append(verdict.passed)
    print("The cases ran on the CPU in Triton's interpreter, in fp16, and were not timed.")
    report.summary(passed.count(True), passed.count(False))
    sys.exit(0 if all(passed) else 1)


def interpreting() -> bool:
    return triton.knobs.runtime.interpret


def restart_in_interpreter() -> None:
    """Run this script again. Triton chooses the interpreter on import, and torch imports it."""
    if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        sys.exit('error: the interpreter of Triton 3.6 needs: pip install "numpy<2.4"')
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, "TRITON_INTERPRET": "1"})
