"""The Relax pass: what it takes, and the results of the module that TVM builds."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F

tvm = pytest.importorskip("tvm")
if not hasattr(tvm, "relax"):
    pytest.skip("this TVM is only a runtime", allow_module_level=True)

from tvm import relax  # noqa: E402
from tvm.relax import op  # noqa: E402

from cutegemm.export.operators import parse  # noqa: E402
from cutegemm.export.relax import offload  # noqa: E402
from cutegemm.export.relax_patterns import find_matches  # noqa: E402

LINEAR = "linear n=64 k=64 dtype=fp16"


def module(function, **shapes):
    rows, builder = tvm.tirx.Var("rows", "int64"), relax.BlockBuilder()
    shapes = shapes or {"x": (rows, 64), "w": (64, 64), "b": (64,), "r": (rows, 64)}
    inputs = [relax.Var(name, relax.TensorType(shape, "float16")) for name, shape in shapes.items()]
    with builder.function("main", inputs):
        with builder.dataflow():
            out = builder.emit_output(function(*inputs))
        builder.emit_func_output(out)
    return builder.get()


def shared(p):
    p = relax.BlockBuilder.current().emit(p)
    return op.nn.relu(p) + p


@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda x, w, b, r: op.nn.gelu(r + op.linear(x, w) + b), [" bias residual activation=gelu"]),
        (lambda x, w, b, r: op.nn.silu(op.matmul(x, w)) + r, [" transposed activation=silu post_residual"]),
        (lambda x, w, b, r: op.linear(x, w, None, "float32").astype("float16") + b, [" bias"]),
        (lambda x, w, b, r: op.linear(x, w) + op.linear(r, w), [" residual", ""]),
        (lambda x, w, b, r: op.nn.relu(op.linear(x, w)) + b, [" activation=relu"]),
        (lambda x, w, b, r: op.linear(x, w) + op.sum(r, 1, keepdims=True), [""]),
        (lambda x, w, b, r: op.linear(x, w) + op.expand_dims(r, 0), [""]),
        (lambda x, w, b, r: shared(op.linear(x, w)), [""]),
        (lambda x, w, b, r: op.linear(x, w, None, "float32"), []),
        (lambda x, w, b, r: op.linear(x, r), []),
    ],
)
def test_patterns(function, expected):
    found = [match.named for match in find_matches(module(function)["main"])]
    assert found == [parse(LINEAR + words) for words in expected]


@pytest.fixture
def build(gpu, tmp_path, monkeypatch):
    """With the emulator, TVM's own kernels and all the tensors are on the CPU."""
    if gpu:
        monkeypatch.setenv("CC", f"{os.environ['CC']} -DCUTEGEMM_DEVICE_TYPE=kDLCPU")
        monkeypatch.setenv("CXX", "c++")  # or TVM would take all of CC for a program's name
        gpu.any_memory = True
    target, device = ("llvm", tvm.cpu()) if gpu else ("cuda", tvm.cuda())

    def build(source):
        tvm.compile(offload(16, 2)(source), target).export_library(path := str(tmp_path / "model.so"))
        main = relax.VirtualMachine(tvm.runtime.load_module(path), device)["main"]
        return lambda *xs: main(*(tvm.runtime.tensor(x.numpy(), device) for x in xs)).numpy()

    return build


def test_a_module_with_dynamic_rows(build, gpu):
    run = build(module(lambda x, w, b, r: -op.nn.relu(op.linear(-x, w, b) + r)))
    for rows in (1, 20):
        x, w, b, r = (torch.randn(shape).half() for shape in ((rows, 64), (64, 64), 64, (rows, 64)))
        expected = -F.relu(F.linear(-x.float(), w.float(), b.float()) + r)
        np.testing.assert_allclose(run(x, w, b, r), expected, atol=1e-3, rtol=1e-3)
    assert not gpu or len(gpu.launches) == 3
