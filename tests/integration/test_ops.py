"""The custom ops as torch's own tools see them."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from cutegemm import gemm, linear, quantize, torch_private
from cutegemm.kernels.gemm.packing import Packing
from cutegemm.ops.adapted import ADAPTED
from cutegemm.ops.define import Definition
from cutegemm.ops.packed_weights import pack
from tests.integration.cases import CASES, normal, offsets
from tests.rows.cases import row_samples


def samples(device):
    """Each op's arguments. They are made only when asked for, since some take a kernel."""

    def leaf(*shape):
        return normal(*shape, device=device, grad=True)

    def plain(*shape):
        return normal(*shape, device=device)

    def scaled():  # in int8, because opcheck's own comparisons have no kernels for FP8
        (a, scale_a), (b, scale_b) = (quantize(plain(256, 192), torch.int8) for _ in range(2))
        return a, b.T, scale_a, scale_b.T

    def ends():
        return offsets(0, 130, 130, 131, 250, device=device)

    def attending(make):  # causally, with no mask and no lengths
        return *(make(2, heads, 70, 64) for heads in (4, 2, 2)), *[None] * 5, 0.0, 0.0, 70, 0, False

    def head(make):
        target = torch.arange(70, device=device)
        return make(70, 64), make(128, 64), target, None, None, -100, 0.0, 0.0, True, True, True

    def packed():
        codes = torch.randint(16, (64, 256), dtype=torch.uint8, device=device)
        return pack(codes, plain(64, 2), None, Packing("int4", 128))

    def attended():
        outputs = torch.ops.cutegemm.attention_keeping(*(inputs := attending(plain)))
        return *inputs, *outputs, plain(2, 4, 70, 64), None

    def convolving():
        return leaf(2, 16, 9, 7), leaf(24, 16, 3, 3), 2, 1, 1, 1, 1, 1, 1, 1, leaf(24)

    def routed():
        indices = torch.arange(40, device=device).view(20, 2) % 3
        return leaf(20, 64), leaf(3, 64, 64), leaf(3, 64, 32), indices, leaf(20, 2)

    def adapted(name, *arguments):
        fields = ADAPTED[name].declaration.parameters()[len(arguments) : -3]
        tails = [plain(16, 128)] if name != "gated_linear" else [plain(128, 16), plain(128, 16)]
        return *arguments, *(field.default for field in fields), plain(256, 16), *tails

    def adapted_gemm():
        return adapted("gemm", plain(256, 192), plain(192, 128), None, None, "relu")

    def adapted_gate():
        return adapted("gated_linear", plain(256, 192), plain(128, 192), plain(128, 192))

    return {
        "adapted_chained_gemm": lambda: adapted(
            "chained_gemm", plain(256, 192), plain(192, 128), None, "x * x"
        ),
        "adapted_gemm": adapted_gemm,
        "adapted_gemm_keeping": adapted_gemm,
        "adapted_gated_linear": adapted_gate,
        "adapted_gated_linear_keeping": adapted_gate,
        "conv": convolving,
        "conv_keeping": convolving,
        "conv_weight_grad": lambda: (
            *(plain(2, 16, 9, 7), plain(2, 24, 9, 7)),
            *(3, 3, 1, 1, 1, 1, 1, 1, 1, 1),
        ),
        "experts": routed,
        "experts_keeping": routed,
        "combine": lambda: (
            plain(40, 64),
            torch.arange(40, dtype=torch.int32, device=device).view(20, 2),
            plain(20, 2),
        ),
        "fp8_linear": lambda: (leaf(128, 256), leaf(128, 256), None, "row"),
        "fp8_linear_keeping": lambda: (plain(128, 256), plain(128, 256), None, "row"),
        "quantize_transposed": lambda: (plain(128, 256), "row", True),
        **row_samples(leaf, plain),
        "attention": lambda: attending(leaf),
        "attention_keeping": lambda: attending(leaf),
        "attention_backward": attended,
        "gemm": lambda: (leaf(2, 128, 192), leaf(256, 192).T, leaf(256), None, "gelu"),
        "gemm_keeping": lambda: (leaf(2, 128, 192), leaf(256, 192).T, leaf(256), None, "gelu"),
        "gemm_out": lambda: (plain(256, 192), plain(256, 256), plain(256, 192)),
        "gated_linear": lambda: (leaf(2, 128, 192), leaf(256, 192), leaf(256, 192)),
        "gated_linear_keeping": lambda: (leaf(2, 128, 192), leaf(256, 192), leaf(256, 192)),
        "chained_gemm": lambda: (
            *(plain(256, 192), plain(192, 128), None),
            *("store(x * t0); x", "column sums", plain(256, 128)),
        ),
        "joined_linear": lambda: (plain(256, 192), *(plain(n, 192) for n in (128, 64, 64))),
        "linear_cross_entropy": lambda: head(leaf),
        "linear_cross_entropy_keeping": lambda: head(plain),  # what it saves has no gradient
        "packed_linear": lambda: (leaf(20, 256), packed(), "int4/128", 64),
        "unpack": lambda: (packed(), "int4/128", 64, 256, torch.bfloat16),
        "grouped_gemm": lambda: (leaf(256, 192), leaf(5, 192, 128), ends()),
        "grouped_gemm_out": lambda: (plain(256, 128), plain(256, 192), plain(5, 192, 128), ends()),
        "scaled_gemm": scaled,
        "scaled_gemm_out": lambda: (plain(256, 256), *scaled()),
        "quantize": lambda: (plain(2, 100, 200), torch.int8, "1x128"),
    }


def test_every_op_has_a_sample():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if "cutegemm::" in name}
    assert registered == {f"cutegemm::{name}" for name in samples("cpu")}


@pytest.mark.parametrize("name", samples("cpu"))
def test_opcheck(name, device):
    arguments = [
        x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x
        for x in samples(device)[name]()
    ]
    outcome = torch.library.opcheck(getattr(torch.ops.cutegemm, name).default, arguments)
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.parametrize("b", [(4,), (4, 5), (1, 4, 5), (2, 4, 0), (3, 1, 4, 5)])
@pytest.mark.parametrize("a", [(4,), (0, 4), (1, 3, 4), (3, 2, 3, 4)])
def test_the_fake_has_matmuls_shape(a, b):
    a, b = normal(*a, device="meta"), normal(*b, device="meta")
    result = torch.ops.cutegemm.gemm(a, b, out_dtype=torch.float32)
    assert (result.shape, result.dtype) == ((a @ b).shape, torch.float32)


def test_fake_tensors_are_checked_and_need_no_gpu():
    with FakeTensorMode():
        assert linear(normal(2, 3, 8), normal(5, 8)).shape == (2, 3, 5)
        with pytest.raises(ValueError, match="disagree on K"):
            linear(normal(2, 3, 8), normal(5, 7))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*is deprecated")
@pytest.mark.parametrize(
    "trace",
    [
        lambda f, *xs: make_fx(f)(*xs),
        pytest.param(
            lambda f, *xs: torch.jit.trace(f, xs),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch dropped it"),
        ),
    ],
)
def test_a_tracer_of_real_tensors_records_the_op(trace, log):
    traced = trace(lambda a, b: gemm(a, b), normal(8, 8), normal(8, 8))
    assert "cutegemm" in str(traced.graph)
    a, b = normal(8, 8), normal(8, 8)
    assert torch.equal(traced(a, b), gemm(a, b))


def test_a_subclass_sees_the_op(log):
    class Tagged(torch.Tensor):
        pass

    assert type(gemm(normal(8, 8).as_subclass(Tagged), normal(8, 8))) is Tagged


def test_a_call_on_plain_tensors_skips_the_dispatcher(log, monkeypatch):
    x, weight = normal(8, 8), torch.nn.Parameter(normal(8, 8))
    monkeypatch.delattr(Definition, "_dispatch")
    linear(x, x)
    with torch.no_grad():
        linear(x, weight)
    with torch.inference_mode():
        linear(x, weight)
        linear(normal(8, 8), weight)
    linear(x, weight).sum().backward()
    assert len(log) == 6


def test_importing_and_calling_loads_no_compiler():
    program = """
import sys, torch, cutegemm
layer = torch.nn.Linear(8, 8, dtype=torch.bfloat16)
cutegemm.swap_linears(layer)
layer(layer.weight).sum().backward()
print(*sys.modules)
"""
    root = __file__.rpartition("/tests/")[0]
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=root).split()
    assert "cutegemm.ops.gemm" in loaded
    assert not {"torch._dynamo", "torch._inductor", "transformers", "cutlass", "tvm_ffi"} & set(
        loaded
    )


@pytest.mark.parametrize("case", ["swiglu", "groups along K", "groups of one size"])
def test_the_flop_counter_counts_the_other_calls_as_torchs_products(case, log):
    def count(function):
        with FlopCounterMode(display=False) as counter:
            function(*inputs)
        return counter.get_total_flops()

    inputs = CASES[case].inputs("cpu")
    rows_left_out = 256 / 250 if case == "groups along K" else 1  # the host reads no offset
    assert count(CASES[case].ours) == round(count(CASES[case].theirs) * rows_left_out) > 0


def test_torchs_private_names_stand_in_one_file():
    for name, target in torch_private.NAMES.items():
        if torch.version.cuda or "_cuda_" not in target:
            getattr(torch_private, name)
    package = Path(torch_private.__file__).parent
    library = (
        x
        for part in ("backend", "kernels", "nn", "ops", "runtime")
        for x in (package / part).rglob("*.py")
    )
    for file in library:
        nodes = ast.walk(ast.parse(file.read_text()))
        names = [
            ast.unparse(x)
            for x in nodes
            if isinstance(x, ast.Attribute | ast.Import | ast.ImportFrom)
        ]
        assert not [
            x for x in names if re.match(r"(from |import )?(torch|aten)(\.\w+)*\._[A-Za-z]", x)
        ], file
