"""The Relax pass: what it takes, and the results of the module that TVM builds."""

import os
import subprocess
import sys
from pathlib import Path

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
        (
            lambda x, w, b, r: op.nn.gelu(r + op.linear(x, w) + b),
            [" bias residual activation=gelu"],
        ),
        (
            lambda x, w, b, r: op.nn.silu(op.matmul(x, w)) + r,
            [" transposed activation=silu post_residual"],
        ),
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
        tvm.compile(offload(16, 2)(source), target).export_library(
            path := str(tmp_path / "model.so")
        )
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


def test_a_convolution_in_torchs_layout(build, gpu):
    def block(x, w, b, r):
        return op.nn.relu(op.nn.conv2d(x, w, padding=1) + op.reshape(b, (1, 64, 1, 1)) + r)

    shapes = {"x": (2, 64, 3, 4), "w": (64, 64, 3, 3), "b": (64,), "r": (2, 64, 3, 4)}
    channels_last = relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OHWI"]})
    (match,) = find_matches((source := channels_last(module(block, **shapes)))["main"])
    assert (match.named.bias, match.named.residual, match.named.activation) == (True, True, "relu")
    x, w, b, r = (torch.randn(shape).half() for shape in shapes.values())
    expected = F.relu(F.conv2d(x.float(), w.float(), b.float(), padding=1) + r)
    np.testing.assert_allclose(build(source)(x, w, b, r), expected, atol=1e-3, rtol=1e-3)
    assert not gpu or len(gpu.launches) == 1


@pytest.mark.sweep
def test_resnet_50_builds_with_no_gpu(tmp_path):
    example = Path(__file__).parents[2] / "examples/deploy/tvm_resnet.py"
    command = [sys.executable, example, "build", tmp_path, "--only=cutegemm", "--batch=1"]
    assert "54 calls of cutegemm" in subprocess.check_output(command, text=True)


def test_a_module_builds_for_cuda_with_no_gpu(tmp_path):
    source = offload(16)(module(lambda x, w, b, r: -op.nn.relu(op.linear(x, w, b) + r)))
    with tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}) as target:
        built = tvm.compile(source, target, relax_pipeline=relax.get_default_pipeline(target))
    built.export_library(str(tmp_path / "model.so"))
    assert b"__tvm_ffi_cutegemm_linear_" in (tmp_path / "model.so").read_bytes()
