"""AOTInductor packages that hold their kernels, and so run where cutegemm is not installed.

Each of our ops becomes a call of a table's entry. AOTInductor calls that as a C function, which is
linked into the package's own library.
"""

import dataclasses
import functools
import hashlib
import os
import subprocess
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils.cpp_extension import include_paths

from cutegemm.export.forms import standard_form
from cutegemm.export.sizing import Sized, open_size
from cutegemm.export.table import NATIVE, Entry, compile_table, make_table, run_compiler
from cutegemm.export.tapes import NeedsTorch, check_launch
from cutegemm.export.tracing import memory_order, replacing_by
from cutegemm.ops.operator import Operator
from cutegemm.ops.product import DTYPES
from cutegemm.runtime.device import Device
from cutegemm.runtime.local import local_device

DEVICE_TYPE = "cuda"
RESULTS = (1, 2, 3)  # there is an op for each number of outputs

_library = torch.library.Library("cutegemm_aoti", "DEF")


def compile_and_package(
    program: ExportedProgram,
    package_path: str | os.PathLike,
    *,
    max_rows: int = 4096,
    inductor_configs: dict[str, Any] | None = None,
) -> str:
    """As `torch._inductor.aoti_compile_and_package`, with cutegemm's kernels inside the package.

    Where the rows are dynamic, every number up to `max_rows` gets a plan, and more take several
    launches.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program is a {type(program).__name__}: pass torch.export.export's result")
    if not isinstance(max_rows, int) or max_rows < 1:
        raise ValueError(f"max_rows is {max_rows!r}: pass a positive int")
    entries = _Entries(local_device(), max_rows)
    rewritten = entries.rewrite(program)

    with tempfile.TemporaryDirectory() as scratch:
        options = dict(inductor_configs or {})
        shims, libraries = "aot_inductor.custom_ops_to_c_shims", "aot_inductor.custom_op_libs"
        options[shims] = {_op(n): [_shim(n)] for n in RESULTS} | options.get(shims, {})
        options[libraries] = [_archive(entries, Path(scratch)), *(options.get(libraries) or ())]
        # Inductor has no option for the folder of such a library.
        folders = os.pathsep.join(filter(None, (scratch, os.environ.get("LIBRARY_PATH"))))
        with mock.patch.dict(os.environ, LIBRARY_PATH=folders):
            return torch._inductor.aoti_compile_and_package(
                rewritten, package_path=os.fspath(package_path), inductor_configs=options
            )


@dataclasses.dataclass
class _Entries:
    device: Device
    max_rows: int
    found: dict[str, Entry] = dataclasses.field(default_factory=dict)

    def rewrite(self, program: ExportedProgram) -> ExportedProgram:
        with replacing_by(self._results):
            rewritten = program.run_decompositions({})
        rewritten.example_inputs = program.example_inputs
        return rewritten

    def _results(self, call: Operator) -> list[Tensor]:
        if (place := next(call.tensors())[1].device).type != DEVICE_TYPE:
            raise ValueError(f"{call.name} is called on {place}: export the model on the GPU")
        try:
            sized = open_size(call, self.max_rows)
            with ThreadPoolExecutor(1) as untraced:  # torch's modes belong to a thread
                number = untraced.submit(self._number, sized).result()
        except NeedsTorch as reason:
            results = standard_form(call)
            warnings.warn(f"cutegemm leaves {call.name} to Inductor: {reason}", stacklevel=1)
            return results
        return self._launch(sized, number)

    def _number(self, sized: Sized) -> int:
        for size in (sized.sizes[0], sized.sizes[-1]):
            check_launch(sized.call(size), self.device)
        self.found.setdefault(key := sized.key(), Entry(sized.traced.name, sized.call, sized.sizes))
        return [*self.found].index(key)

    def _launch(self, sized: Sized, number: int) -> list[Tensor]:
        """Every tensor crosses as a contiguous one, with its dimensions in the order of memory."""
        inputs = [x.permute(memory_order(x.stride())) for _, x in sized.traced.tensors()]
        outputs = [(memory_order(x.strides), x) for x in sized.traced.outputs()]
        layouts: list[Any] = []
        for order, (shape, _, dtype) in outputs:
            layouts += DTYPES.index(dtype), len(order), *(shape[dim] for dim in order)
        outs = _op(len(outputs))(inputs, number, sized.size, sized.in_parts, layouts)
        return [
            sized.restore(out.permute([order.index(dim) for dim in range(len(order))]))
            for out, (order, _) in zip([outs] if len(outputs) == 1 else outs, outputs, strict=True)
        ]


@functools.cache
def _op(results: int) -> Any:
    name, types = f"cutegemm_call{results}", ", ".join(["Tensor"] * results)
    parameters = "Tensor[] inputs, int entry, SymInt size, bool in_parts, SymInt[] layouts"
    _library.define(f"{name}({parameters}) -> ({types})", tags=[torch.Tag.needs_contiguous_strides])

    @torch.library.register_fake(f"cutegemm_aoti::{name}", lib=_library)
    def describe(inputs: list[Tensor], *rest: Any) -> Any:
        layouts, outs = rest[-1], []
        while layouts:
            dtype, rank, *layouts = layouts
            outs.append(inputs[0].new_empty(layouts[:rank], dtype=DTYPES[dtype]))
            layouts = layouts[rank:]
        return outs[0] if results == 1 else tuple(outs)

    return getattr(torch.ops.cutegemm_aoti, name).default


def _shim(results: int) -> str:
    """Declare the C function that AOTInductor calls for an op."""
    return (
        f"AOTITorchError aoti_torch_{DEVICE_TYPE}_cutegemm_call{results}("
        "const AtenTensorHandle* inputs, int64_t count, int64_t entry, int64_t size, "
        "int32_t in_parts, const int64_t* layouts, int64_t, "
        f"{', '.join(f'AtenTensorHandle* out{i}' for i in range(results))})"
    )


def _archive(entries: _Entries, folder: Path) -> str:
    """Build a static library, and name it after its content, which Inductor's cache cannot see."""
    table = compile_table(make_table([*entries.found.values()], entries.device), folder)
    outs = {n: ", ".join(f"out{i}" for i in range(n)) for n in RESULTS}
    (folder / "shims.inc").write_text(
        "".join(
            f'extern "C" {_shim(n)} {{\n'
            f"  return call(inputs, count, entry, size, in_parts, layouts, {{{outs[n]}}});\n}}\n"
            for n in RESULTS
        )
    )
    options = [f"-DUSE_{DEVICE_TYPE.upper()}", *(f"-I{path}" for path in include_paths())]
    run_compiler(folder, "CXX", *options, "-c", NATIVE / "aoti.cc", "-o", "shims.o")
    content = table.read_bytes() + (folder / "shims.o").read_bytes()
    name = f"cutegemm_{hashlib.sha256(content).hexdigest()[:16]}"
    subprocess.run(["ar", "rcs", f"lib{name}.a", "shims.o", table], cwd=folder, check=True)
    return name
