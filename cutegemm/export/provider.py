"""Builds an ONNX Runtime plug-in provider with the kernels that one model needs.

Only the provider knows the patterns, and only ONNX Runtime knows the graph that its optimiser makes
of a file. So a provider with no kernels is loaded first, and lists what it would take.
"""

import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import onnxruntime

from cutegemm.export.operators import Conv2d, parse
from cutegemm.export.table import (
    NATIVE,
    CompilerError,
    Entry,
    Table,
    compile_table,
    make_table,
    run_compiler,
)
from cutegemm.runtime.device import Device

NAME = "cutegemm"
HEADER = "onnxruntime_cxx_api.h"


class Provider(NamedTuple):
    binary: bytes
    table: Table
    taken: Counter[str]  # how many of the model's nodes each operator serves


def build_provider(model: Path, max_rows: int, max_batch: int, device: Device) -> Provider:
    """Where shapes leave the rows or a convolution's batch open, each number gets a plan."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _compile(folder)
        listed = _survey(model, _link(make_table([], device), folder, "survey.so"))
        if not listed:
            raise ValueError(
                f"{model} has no MatMul, Gemm or Conv that the provider takes: it needs a constant "
                "weight in float16 or bfloat16"
            )
        entries = []
        for words, size in dict.fromkeys((words, int(size)) for _, words, size in listed):
            most = size or (max_batch if isinstance(parse(words), Conv2d) else max_rows)
            entries.append(Entry(f"{words}@{size}", parse(words), range(size or 1, most + 1)))
        table = make_table(entries, device)
        taken = Counter(words for stage, words, _ in listed if stage == "taken")
        return Provider(_link(table, folder, "provider.so").read_bytes(), table, taken)


def _compile(folder: Path) -> None:
    try:
        run_compiler(folder, "CXX", "-c", NATIVE / "onnx_provider.cc", "-o", "provider.o")
    except CompilerError as error:
        if f"{HEADER}: No such file" not in str(error):
            raise
        raise CompilerError(
            f"the provider needs ONNX Runtime's headers, 1.24 or newer: add the folder of {HEADER} "
            "to CPATH. conda-forge's onnxruntime-cpp has them"
        ) from None


def _link(table: Table, folder: Path, name: str) -> Path:
    inputs = "provider.o", compile_table(table, folder), "-ldl", "-pthread"
    run_compiler(folder, "CXX", "-shared", *inputs, "-o", name)
    return folder / name


def _survey(model: Path, library: Path) -> list[list[str]]:
    """List the stage, the words and the static size, or 0, of each match."""
    (listing := library.with_suffix(".txt")).write_text("")
    onnxruntime.register_execution_provider_library(str(library), str(library))
    try:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3  # it would warn that some nodes stay on the CPU
        options.add_session_config_entry(f"ep.{NAME}.survey", str(listing))
        *_, newest = (x for x in onnxruntime.get_ep_devices() if x.ep_name == NAME)
        options.add_provider_for_devices([newest], {})
        try:
            onnxruntime.InferenceSession(model, options, enable_fallback=False)
        except Exception as error:  # its exceptions have no common base
            failure = f"ONNX Runtime cannot load {model}: {error}"
        else:
            return [line.split("@") for line in listing.read_text().splitlines()]
    finally:  # the session is gone by now, which a traceback would have prevented
        onnxruntime.unregister_execution_provider_library(str(library))
    raise ValueError(failure)
