"""The ONNX Runtime provider: which nodes it takes, and their results against ONNX's reference."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cutegemm import cli
from cutegemm.runtime.device import H100_SXM

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from onnx.reference import ReferenceEvaluator  # noqa: E402

from cutegemm.export import provider  # noqa: E402

ROOT = Path(__file__).parents[2]
FOLDERS = os.environ.get("CPATH", "").split(os.pathsep)
pytestmark = pytest.mark.skipif(
    not any(Path(folder, provider.HEADER).exists() for folder in FOLDERS),
    reason="ONNX Runtime's headers are not in CPATH",
)
random = np.random.default_rng(0)
CONSTANTS = {
    **{name: random.normal(0, 1 / 8, (64, 64)) for name in ("w", "v")},
    "b": random.normal(size=64),
    "column": random.normal(size=(4, 1)),
    "f": random.normal(0, 1 / 24, (64, 64, 3, 3)),
    "line": random.normal(size=(8, 64, 2)),
    "half": 0.5,
    "one": 1,
    "root": 2**0.5,
    "near": 1.4,
}
LINEAR = "linear n=64 k=64 dtype=fp16"
PRODUCT = "p = MatMul(x, w)\n"
ERF = PRODUCT + "d = Div(p, root)\n e = Erf(d)\n s = Add(e, one)\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has the provider's object file, which takes long to compile."""
    provider._compile(folder := tmp_path_factory.mktemp("provider"))
    return folder


@pytest.fixture
def compiled_once(folder, monkeypatch):
    made = folder / "provider.o"
    monkeypatch.setattr(provider, "_compile", lambda to: (to / made.name).symlink_to(made))


@pytest.fixture(scope="module")
def surveyor(folder):
    return provider._link(provider.make_table([], H100_SXM), folder, "survey.so")


def save(path, nodes, inputs="float16[m, 64] x, float16[m, 64] r", outputs="float16[m, 64] y"):
    text = f'<ir_version: 10, opset_import: ["": 20]> graph ({inputs}) => ({outputs}) {{ {nodes} }}'
    model = onnx.parser.parse_model(text)
    used = {name for node in model.graph.node for name in node.input} & {*CONSTANTS}
    arrays = (onnx.numpy_helper.from_array(np.array(CONSTANTS[x], np.float16), x) for x in used)
    model.graph.initializer.extend(arrays)
    onnx.save(model, path / "model.onnx")
    return path / "model.onnx"


@pytest.mark.parametrize(
    "nodes, expected",
    [
        (PRODUCT + "q = Add(r, p)\n y = Add(b, q)", [" bias residual"]),
        (
            "p = Gemm<transB=1>(x, w, b)\n q = Relu(p)\n y = Add(q, r)",
            [" bias activation=relu post_residual"],
        ),
        ("y = Gemm(x, w, r)", [" residual"]),
        (PRODUCT + 'y = Gelu<approximate="tanh">(p)', [" activation=gelu_tanh"]),
        (PRODUCT + "s = Sigmoid(p)\n y = Mul(s, p)", [" activation=silu"]),
        (ERF + "t = Mul(p, s)\n y = Mul(t, half)", [" activation=gelu"]),
        (ERF + "t = Mul(half, s)\n y = Mul(p, t)", [" activation=gelu"]),
        (ERF + "t = Mul(p, half)\n y = Mul(t, s)", [" activation=gelu"]),
        (PRODUCT + "q = MatMul(r, v)\n y = Add(p, q)", ["", " residual"]),
        # What only looks like an epilogue stays outside.
        (ERF.replace("root", "near") + "t = Mul(p, s)\n y = Mul(t, half)", [""]),
        (PRODUCT + "s = Sigmoid(p)\n y = Mul(s, r)", [""]),
        (PRODUCT + "q = Relu(p)\n y = Add(q, p)", [""]),
        (PRODUCT + "y = Add(p, p)", [""]),
        (PRODUCT + "q = Relu(p)\n y = Add(q, b)", [" activation=relu"]),
        ("y = Gemm(x, w, column)", []),
        ("y = Gemm<alpha=2.0>(x, w, b)", []),
        ("y = Gemm<beta=2.0>(x, w, b)", []),
        ("y = Gemm<transA=1>(x, w)", []),
        ("y = MatMul(x, r)", []),
    ],
)
def test_patterns(surveyor, tmp_path, nodes, expected):
    listed = provider._survey(save(tmp_path, nodes), surveyor)
    assert sorted(x for stage, x, _ in listed if stage == "taken") == [LINEAR + x for x in expected]


@pytest.fixture
def run(gpu, compiled_once, tmp_path):
    """Builds a provider for a model, and returns what it takes, and a checked way to run it."""
    sessions, library = [], str(tmp_path / "provider.so")

    def check(*shapes):
        inputs = zip("xr", shapes, strict=False)
        inputs = {name: random.normal(size=shape).astype(np.float16) for name, shape in inputs}
        results = sessions[0].run(None, inputs)
        expected = ReferenceEvaluator(str(tmp_path / "model.onnx")).run(None, inputs)
        for ours, theirs in zip(results, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=5e-3, atol=5e-3, strict=True)

    def build(*graph):
        built = provider.build_provider(model := save(tmp_path, *graph), 16, 2, H100_SXM)
        Path(library).write_bytes(built.binary)
        onnxruntime.register_execution_provider_library(library, library)
        stack.callback(onnxruntime.unregister_execution_provider_library, library)
        stack.callback(sessions.clear)
        options = onnxruntime.SessionOptions()
        devices = [x for x in onnxruntime.get_ep_devices() if x.ep_name == "cutegemm"]
        options.add_provider_for_devices(devices, {})
        sessions.append(onnxruntime.InferenceSession(model, options, enable_fallback=False))
        return built.taken, check

    with contextlib.ExitStack() as stack:
        yield build


def layer(x, residual, out, product="MatMul({}, w)"):
    steps = f"{out}1 = {product.format(x)}\n {out}2 = Add({out}1, b)\n"
    return f"{steps} {out}3 = Add({out}2, {residual})\n {out} = Relu({out}3)\n"


def test_a_tensor_stays_on_the_gpu_between_its_nodes(run, gpu):
    taken, check = run(layer("x", "r", "h") + layer("h", "r", "y", "Gemm<transB=1>({}, v)"))
    assert taken == {f"{LINEAR} bias residual activation=relu": 2}
    check((5, 64), (5, 64))
    if gpu:
        gpu.calls.clear()
        check((5, 64), (5, 64))
        assert (gpu.calls["cuMemcpyHtoD"], gpu.calls["cuMemcpyDtoH"]) == (2, 1)
        assert gpu.calls["cuLaunchKernelEx"] == 2
    for rows in (0, 1, 35):  # the last takes three calls
        check((rows, 64), (rows, 64))


def test_among_nodes_on_the_cpu(run):
    nodes = "n = Neg(x)\n" + layer("n", "r", "h") + "t = Tanh(h)\n" + layer("t", "h", "y")
    inputs, outputs = "float16[a, b, 64] x, float16[c, d, e] r", "float16[] y, float16[] h"
    taken, check = run(nodes, inputs, outputs)
    assert taken == {f"{LINEAR} bias residual activation=relu": 2}
    check((2, 3, 64), (2, 3, 64))
    check((2, 1, 64), (1, 3, 1))  # each side broadcasts
    with pytest.raises(Exception, match="do not agree"):
        check((2, 3, 64), (2, 4, 64))


def test_static_shapes_are_fused_through_reshapes(run):
    inputs = "float16[2, 4, 64] x, float16[2, 4, 64] r"
    taken, check = run(layer("x", "r", "y"), inputs, "float16[2, 4, 64] y")
    assert taken == {f"{LINEAR} bias residual activation=relu": 1}
    check((2, 4, 64), (2, 4, 64))


def test_convolutions_keep_their_channels_last(run, gpu):
    block = "{0}1 = Conv<pads=[1, 1, 1, 1]>({1}, f, b)\n {0}2 = Add({0}1, r)\n {0} = Relu({0}2)\n"
    inputs = "float16[n, 64, 3, 4] x, float16[n, 64, 3, 4] r"
    taken, check = run(block.format("h", "x") + block.format("y", "h"), inputs, "float16[] y")
    ((words, count),) = taken.items()
    assert count == 2 and words.endswith("bias residual activation=relu") and "image=3x4" in words
    check((2, 64, 3, 4), (2, 64, 3, 4))
    assert not gpu or gpu.calls["cuMemcpyDtoH"] == 1


@pytest.mark.parametrize(
    "options, weight, shape, expected",
    [
        (
            "<strides=[2], dilations=[3]>",
            "line",
            "2, 64, 9",
            "image=1x9 kernel=1x2 stride=1x2 padding=0x0 dilation=1x3",
        ),
        ("<pads=[0, 0, 1, 1]>", "f", "2, 64, 5, 5", None),
        ('<auto_pad="SAME_UPPER">', "f", "2, 64, 5, 5", None),
        ("<group=2>", "f", "2, 128, 5, 5", None),
        ("", "f", "2, 64, h, w", None),
    ],
)
def test_which_convolutions(surveyor, tmp_path, options, weight, shape, expected):
    model = save(tmp_path, f"y = Conv{options}(x, {weight})", f"float16[{shape}] x", "float16[] y")
    listed = provider._survey(model, surveyor)
    assert [expected in x for stage, x, _ in listed if stage == "taken"] == [True] * bool(expected)


def test_a_model_with_nothing_to_take_is_refused(compiled_once, tmp_path, capsys):
    (tmp_path / "text").write_text("no model")
    for model, message in (
        (save(tmp_path, "y = Add(x, r)"), "no MatMul"),
        (tmp_path / "text", "cannot load"),
    ):
        assert cli.main(["export", str(tmp_path / "out"), "--onnx", str(model)]) == 2
        assert message in capsys.readouterr().err and not (tmp_path / "libout.so").exists()


def test_the_pretrained_minilm_is_partitioned():
    pytest.importorskip("huggingface_hub")
    command = [sys.executable, ROOT / "examples/deploy/onnx_minilm.py", "--rows=1:1"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "CUTEGEMM_REQUIRE_GPU": "0"}
    output = subprocess.check_output(
        command, env=environment | {"PYTHONPATH": str(ROOT)}, text=True
    )
    assert "36 of 36 linear layers" in output and "Not run" in output
    assert "6 × linear n=1536 k=384 dtype=fp16 bias activation=gelu" in output
    assert "6 × linear n=384 k=1536 dtype=fp16 bias residual" in output
