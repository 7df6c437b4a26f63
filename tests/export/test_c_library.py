"""`cutegemm export`: its libraries make the Python call's launches, and refuse bad input."""

import ctypes
import subprocess
import sys
import threading
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from pathlib import Path

import pytest
import torch

from cutegemm import cli
from cutegemm.emulator import DslFunction, host, isolated
from cutegemm.export.library import build_library
from cutegemm.export.operators import parse
from cutegemm.export.table import Entry
from cutegemm.gpu import missing_gpu
from cutegemm.lab.library import small_gpu
from cutegemm.runtime.compiler import ENTRY
from cutegemm.runtime.device import H100_SXM

OK, BAD_SIZE, BAD_POINTER, CUDA_ERROR = range(4)
FUSED = "linear n=64 k=64 dtype=fp16 bias residual activation=relu"

CONV = (
    "conv2d in_channels=64 out_channels=64 image=5x4 kernel=3x3 stride=2x1 padding=1x1 dtype=fp16"
)
CONV += " bias residual activation=relu"
STEM = CONV.replace("in_channels=64", "in_channels=3")  # whose operands a kernel copies first


class Loaded:
    """A library with one operator, `op`."""

    def __init__(self, folder, words, sizes, device=H100_SXM):
        self.named = parse(words)
        self.built = build_library("mine", [Entry("op", self.named, sizes)], device)
        (folder / "libmine.so").write_bytes(self.built.binary)
        self.c = ctypes.CDLL(folder / "libmine.so")
        self.c.mine_error.restype, self.c.mine_op_workspace.restype = c_char_p, c_size_t

    def workspace(self, size):
        return self.c.mine_op_workspace(c_int64(size))

    def __call__(self, size, pointers, workspace_bytes=0, stream=0):
        pointers = (c_void_p(x.data_ptr() if torch.is_tensor(x) else x) for x in pointers)
        status = self.c.mine_op(
            c_int64(size), *pointers, c_size_t(workspace_bytes), c_void_p(stream)
        )
        return (status, self.c.mine_error().decode()) if status else OK

    def operands(self, size, device="cpu"):
        """A call on random tensors, and its pointers."""
        call, place = self.named(size), isolated if device == "cpu" else torch.Tensor.cuda
        for name, x in [*call.tensors()]:
            scale = x[0].numel() ** -0.5 if name in ("b", "w_gate", "w_up", "weight") else 1
            setattr(call, name, place(torch.empty_like(x, device="cpu").normal_(0, scale)))
        outs = [place(x.empty(torch.empty(0)).fill_(torch.nan)) for x in call.outputs()]
        workspace = place(torch.zeros(self.workspace(size) + 16, dtype=torch.uint8))
        return call, [*(x for _, x in call.tensors()), *outs, workspace]


@pytest.mark.parametrize(
    "words, sizes",
    [
        (FUSED, range(1, 17)),
        ("gated_linear n=64 k=64 bias", range(3, 6)),
        (CONV, range(1, 3)),
        (STEM, range(2, 3)),
        ("layer_norm n=72 dtype=fp16", range(1, 6)),
        pytest.param("rms_norm n=64 eps=0.5", range(1, 6), marks=pytest.mark.sweep),
        pytest.param("linear n=9 k=8 post_residual", range(1, 6), marks=pytest.mark.sweep),
    ],
)
def test_results(gpu, tmp_path, words, sizes):
    library = Loaded(tmp_path, words, sizes)
    for size in (sizes[0], sizes[-1]):
        call, pointers = library.operands(size, "cpu" if gpu else "cuda")
        if gpu:
            gpu.tensors = pointers
        assert library(size, pointers, library.workspace(size)) == OK
        out = pointers[-2]
        torch.testing.assert_close(out, call.reference()[0].to(out.dtype), atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize(
    "words, sizes, device",
    [
        (FUSED, range(1, 17), H100_SXM),
        ("linear n=256 k=8192", range(270, 304), small_gpu(8)),
        (CONV, range(1, 3), H100_SXM),
        pytest.param(
            "linear n=1024 k=4096 bias", range(1, 4097), H100_SXM, marks=pytest.mark.sweep
        ),
    ],
)
def test_every_size_launches_as_python_does(emulated, tmp_path, monkeypatch, words, sizes, device):
    """The other side is the DSL's own host code, run by the emulator with the real addresses."""
    library, emulated.runs = Loaded(tmp_path, words, sizes, device), False
    monkeypatch.setattr(host, "run_launches", lambda launches, *_: expected.extend(launches))
    functions = {x: DslFunction(y.object_file, ENTRY, y.ptx) for x, y in emulated.binaries.items()}
    workspace = torch.empty(library.built.table.workspace_bytes(0) + 16, dtype=torch.uint8)
    *tensors, _ = library.operands(sizes[-1])[1]

    def described(launch):
        fields = "grid", "block", "cluster", "shared_bytes", "overlaps", "parameters"
        return launch.program.kernel.name, *(getattr(launch, x) for x in fields)

    for size in sizes:
        call, expected, emulated.launches = library.named(size), [], []
        for (name, like), x in zip([*call.tensors()], tensors, strict=False):
            setattr(call, name, x[: len(like)])
        plan = call.plan(device)
        kernel = functions[plan.spec.kernel]
        call.run(call.launcher(plan, kernel=kernel, allocate=lambda *_: workspace), tensors[-1:], 0)
        assert library(size, [*tensors, workspace], plan.workspace_bytes, stream=77) == OK
        assert expected and [*map(described, emulated.launches)] == [*map(described, expected)]
        assert library.workspace(size) == plan.workspace_bytes
    assert set(emulated.streams) == {77}
    assert len(library.built.table.spans[0]) <= len(sizes) / 2
    assert emulated.calls["cuLibraryLoadData"] == len(library.built.table.functions)
    if needed := library.workspace(size):
        assert library(size, [*tensors, workspace], needed - 1)[0] == BAD_SIZE
    assert needed or device == H100_SXM


def test_bad_calls_launch_nothing(emulated, tmp_path):
    library = Loaded(tmp_path, FUSED, range(2, 17))
    call, (x, weight, bias, residual, out, _) = library.operands(8)
    good = [x, weight, bias, residual, out, 0]
    for size in (-1, 0, 1, 17, 2**32 + 8):
        message = f"op: the size is {size}, and it was exported for 2 to 16"
        assert library(size, good) == (BAD_SIZE, message) and library.workspace(size) == 0
    for i, name in enumerate(("x", "weight", "bias", "residual", "out")):
        for address in (0, good[i].data_ptr() + 2):
            status, message = library(8, [*good[:i], address, *good[i + 1 :]])
            assert status == BAD_POINTER and f"{name} is at {address:#x}" in message
    for name, address in (("x", x[7]), ("weight", weight), ("residual", residual[1])):
        status, message = library(8, [*good[:4], address, 0])
        assert status == BAD_POINTER and f"out overlaps {name}" in message
    emulated.attributes[75] = 8
    status, message = library(8, good)
    assert status == CUDA_ERROR and "compute capability 8.0" in message
    assert not emulated.launches

    # It recovers, in place, and in a thread that has no context.
    emulated.attributes[75], emulated.tensors, expected = 9, good[:5], call.reference()[0].half()
    thread = threading.Thread(target=library, args=(8, [*good[:4], residual, 0]))
    thread.start()
    thread.join()
    torch.testing.assert_close(residual, expected, atol=2e-3, rtol=1e-2)


@pytest.mark.hopper
def test_a_graph_captures_the_first_call(tmp_path):
    library, graph = Loaded(tmp_path, FUSED, range(1, 17)), torch.cuda.CUDAGraph()
    call, pointers = library.operands(9, "cuda")
    with torch.cuda.graph(graph):
        stream = torch.cuda.current_stream().cuda_stream
        assert library(9, pointers, library.workspace(9), stream) == OK
    call.a.normal_()
    graph.replay()
    torch.testing.assert_close(pointers[-2], call.reference()[0].half(), atol=2e-3, rtol=1e-2)


def test_a_c_program_links_it_and_nothing_else(tmp_path):
    command = ["export", str(tmp_path / "mine"), "--op", f"up: {FUSED}", "--rows", "1:16"]
    assert cli.main(command) == 0
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "mine.h"\nint main(void) {\n'
        "  int status = mine_up(MINE_UP_MAX_SIZE + 1, 0, 0, 0, 0, 0, 0, 0, 0);\n"
        "  return puts(mine_error()) < 0 || status != MINE_BAD_SIZE;\n}\n"
    )
    script = "cc -std=c99 -Wall -Werror main.c -L. -lmine && LD_LIBRARY_PATH=. ./a.out"
    script += " && ldd libmine.so && nm -D --defined-only libmine.so"
    output = subprocess.check_output(script, shell=True, cwd=tmp_path, text=True)
    assert "the size is 17" in output and "mine_up_workspace" in output
    assert not any(word in output for word in ("python", "torch", "tvm", "cute", "cuda"))
    assert cli.main(command) == 2 and cli.main([*command, "--force"]) == 0


@pytest.mark.sweep
def test_the_example():
    example = Path(__file__).parents[2] / "examples/deploy/c_library.py"
    output = subprocess.check_output([sys.executable, example, "--rows=16"], text=True)
    assert ("Not run" if missing_gpu() else "The same bits as in Python") in output


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("mine", ["--op", "linear n=8 k=8"], "begin with a name"),
        ("mine", ["--op", "a: lineal"], "no operator 'lineal'"),
        ("mine", ["--op", "a: linear n=8"], "missing required field `k`"),
        ("mine", ["--op", "a: linear n=8 k=0"], ">= 1"),
        ("mine", ["--op", "a: linear n=8 k=8 bais"], "unknown field `bais`"),
        ("mine", ["--op", "a: linear n=8 k=8 k=16"], "gives k twice"),
        ("mine", ["--op", "a: linear n=8 k=8 activation=tanh"], "'relu'"),
        ("mine", ["--op", "a: gated_linear n=8 k=12"], "multiple of 8"),
        ("mine", ["--op", "a(){}: linear n=8 k=8"], "cannot name a C function"),
        ("mine", ["--op", "error: linear n=8 k=8"], "two functions"),
        ("my-own", ["--op", "a: linear n=8 k=8"], "cannot name a C function"),
        ("mine", ["--op", "a: linear n=8 k=8", "--rows", "0:4"], "a rising range"),
        ("mine", ["--op", "a: linear n=8 k=8", "--rows", "1:100000"], "65536"),
    ],
)
def test_bad_commands_write_nothing(tmp_path, capsys, name, options, message):
    assert cli.main(["export", str(tmp_path / name), *options]) == 2
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())
