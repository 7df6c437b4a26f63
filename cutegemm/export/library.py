"""A shared library and its C header, with a function for each entry."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cutegemm.export.table import Entry, Table, compile_table, make_table, run_compiler
from cutegemm.kernels.parts.hardware import dtype_name
from cutegemm.runtime.device import Device

_HEADER = """\
/* Made by `cutegemm export`, with plans for an {device}.

   Tensors are in the current GPU's memory, aligned to 16 bytes. A call returns at once, and its
   work is ordered on `stream`, a cudaStream_t. Any thread may call, and a CUDA graph can capture
   it. Calls that may run at the same time need a workspace each. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* What a call returns. After a bad size or pointer nothing has been launched. */
enum {{ {upper}_OK, {upper}_BAD_SIZE, {upper}_BAD_POINTER, {upper}_CUDA_ERROR }};

/* Says what was wrong in this thread's last call that failed. */
const char *{name}_error(void);
{functions}
#ifdef __cplusplus
}}
#endif
"""

_DECLARATIONS = """
/* At the largest size:
{tensors} */
#define {upper}_MIN_SIZE {first}
#define {upper}_MAX_SIZE {last}
#define {upper}_MAX_WORKSPACE {workspace}
size_t {name}_workspace(int64_t size);
{prototype};
"""

_DEFINITIONS = """
size_t {name}_workspace(int64_t size) {{ return cutegemm_workspace({index}, size); }}
{prototype} {{
  void *const pointers[] = {{{pointers}, workspace}};
  return cutegemm_call({index}, size, pointers, workspace_bytes, stream);
}}
"""


class Library(NamedTuple):
    header: bytes
    binary: bytes
    table: Table


def build_library(name: str, entries: Sequence[Entry], device: Device) -> Library:
    """Build `lib{name}.so` and `{name}.h`. An entry's function is called `{name}_{entry}`."""
    _check_names(name, [entry.name for entry in entries])
    table = make_table(entries, device)
    fields = [_fields(name, table, index) for index in range(len(entries))]
    header = _HEADER.format(
        name=name,
        upper=name.upper(),
        device=re.sub(r"[^\w -]", "", device.name),
        functions="".join(map(_DECLARATIONS.format_map, fields)),
    )
    source = (
        '#include "runtime.h"\n#pragma GCC visibility push(default)\n#include "public.h"\n'
        f"const char *{name}_error(void) {{ return cutegemm_message(); }}\n"
    ) + "".join(map(_DEFINITIONS.format_map, fields))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "public.h").write_text(header)
        (folder / "public.c").write_text(source)
        inputs = "public.c", compile_table(table, folder), "-ldl", "-pthread"
        run_compiler(folder, "CC", "-shared", f"-Wl,-soname,lib{name}.so", *inputs, "-o", "out")
        return Library(header.encode(), (folder / "out").read_bytes(), table)


def _check_names(library: str, entries: list[str]) -> None:
    for name in (library, *entries):
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise ValueError(f"{name!r} cannot name a C function: use a to z, digits and _")
    if library.split("_")[0] == "cutegemm":
        raise ValueError(f"{library!r} begins with the library's own prefix: choose another name")
    taken = ["error", *entries, *(f"{name}_workspace" for name in entries)]
    if twice := [name for name in taken if taken.count(name) > 1]:
        raise ValueError(f"two functions would be called {library}_{twice[0]}: rename an operator")


def _fields(library: str, table: Table, index: int) -> dict[str, object]:
    entry = table.entries[index]
    name, names, call = f"{library}_{entry.name}", entry.pointers(), entry.call(entry.sizes[-1])
    inputs = [(tuple(x.shape), x.stride(), x.dtype) for _, x in call.tensors()]
    tensors = (
        f"     {x}: {dtype_name(dtype)} of shape {shape} and strides {strides}"
        for x, (shape, strides, dtype) in zip(names, (*inputs, *call.outputs()), strict=True)
    )
    parameters = (f"{'const ' * (i < len(inputs))}void *{x}" for i, x in enumerate(names))
    return {
        "name": name,
        "upper": name.upper(),
        "index": index,
        "first": entry.sizes[0],
        "last": entry.sizes[-1],
        "workspace": table.workspace_bytes(index),
        "tensors": "\n".join(tensors),
        "pointers": ", ".join(f"(void *){x}" for x in names),
        "prototype": f"int {name}(int64_t size, {', '.join(parameters)},\n"
        "    void *workspace, size_t workspace_bytes, void *stream)",
    }
