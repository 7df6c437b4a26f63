"""QuantizedWeight: its values, its products, and what else torch does with a tensor."""

import copy
import io
import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

import cutegemm
from cutegemm import QuantizedWeight, load_weights, save_weights
from tests.integration.backend.harness import error, randn, weight

E4M3 = torch.float8_e4m3fn
STORED = Path(__file__).with_name("stored-v1.safetensors")
DEVICES = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
ROUNDING = 2**-8  # of bfloat16, at most

# What rounding to each format costs on normal values, in the root mean square, with a tenth added.
# b uniform bits over a range of r deviations cost r / (2**b - 1) / sqrt(12); e4m3 costs 2.7%.
FORMATS = [
    ("int4", {}, 0.11),
    ("int4", {"group": 16, "zeros": False}, 0.09),
    ("int4", {"group": "row"}, 0.125),
    ("int8", {}, 0.008),
    ("int8", {"group": 32, "zeros": True}, 0.0055),
    ("fp8", {}, 0.03),
    ("fp8", {"group": "tensor"}, 0.03),
    ("fp8", {"group": "block"}, 0.03),
    ("nf4", {}, 0.10),
    ("mxfp4", {}, 0.125),
    ("nvfp4", {}, 0.105),
]
EACH_FORMAT = pytest.mark.parametrize(("format", "options", "bound"), FORMATS, ids=str)


def quantized(n=48, k=32, format="int4", **keywords):
    return QuantizedWeight.from_float(weight(n, k, **keywords), format)


def layer_with(weight):
    layer = nn.Linear(*weight.shape[::-1], dtype=weight.dtype, device=weight.device)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def same(x, y):
    return (x.encoding, x.shape) == (y.encoding, y.shape) and x.dequantize().equal(y.dequantize())


@EACH_FORMAT
def test_rounding_errs_as_the_format_must_and_survives_storage(format, options, bound, tmp_path):
    values = weight(136, 273)
    values[3] = 0
    ours = QuantizedWeight.from_float(values, format, **options)
    assert bound / 2 < error(ours.dequantize(), values) < bound
    assert not ours.dequantize()[3].any()
    save_weights({"w": ours, "t": ours.T}, tmp_path / "file")
    loaded = load_weights(tmp_path / "file")
    assert same(loaded["w"], ours) and same(loaded["t"], ours.T)
    assert same(pickle.loads(pickle.dumps(ours)), ours)


@DEVICES
@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "nf4", "mxfp4", "nvfp4"])
def test_a_layer_multiplies_by_its_values_and_has_xs_gradient(format, where):
    values = weight(136, 272, device=where)
    layer = layer_with(QuantizedWeight.from_float(values, format))
    x, exact = randn(2, 3, 272, device=where).requires_grad_(), layer.weight.dequantize().double()
    assert error(exact, values) < 0.125
    y = layer(x)
    assert error(y, x.double() @ exact.T + layer.bias) < ROUNDING
    y.backward(y.detach())
    assert error(x.grad, y.double() @ exact) < ROUNDING
    assert error(layer.bias.grad, y.double().sum((0, 1))) < ROUNDING


@DEVICES
@pytest.mark.parametrize(("depth", "group"), [(16512, 128), (4304, 16), (4304, 128), (480, 96)])
def test_codes_give_their_values_at_awkward_depths(depth, group, where):
    count = -(-depth // group)
    codes, zeros = (torch.randint(16, (24, x), device=where) for x in (depth, count))
    scales, groups = randn(24, count, device=where), torch.randperm(depth, device=where) // group
    ours = QuantizedWeight.from_codes(codes, scales, zeros, group=group, column_groups=groups)
    exact = ((codes - zeros[:, groups]) * scales[:, groups].double()).bfloat16()
    assert ours.dequantize().equal(exact) and same(
        QuantizedWeight.from_codes(*ours.to_codes()), ours
    )
    x = randn(3, depth, device=where)
    assert error(cutegemm.linear(x, ours), x.double() @ exact.double().T) < ROUNDING


def test_the_defaults_of_from_codes():
    codes, scales = torch.randint(16, (8, 64)), randn(8, 2).half()
    exact = (codes - 8) * scales.repeat_interleave(32, 1)
    assert QuantizedWeight.from_codes(codes, scales).dequantize().equal(exact)
    assert QuantizedWeight.from_codes(codes, scales, zeros=8).dequantize().equal(exact)
    assert QuantizedWeight.from_codes(codes + 120, scales, format="int8").dequantize().equal(exact)
    exact = (codes - 3) * scales[:, :1]
    assert QuantizedWeight.from_codes(codes, scales[:, :1], 3).dequantize().equal(exact)


def test_fp8_scales_may_be_of_blocks_or_of_the_tensor():
    codes, scales = randn(200, 300).to(E4M3), torch.rand(2, 3)
    exact = codes.float() * torch.kron(scales, torch.ones(128, 128))[:200, :300]
    ours = QuantizedWeight.from_codes(codes, scales, format="fp8", group=128)
    assert ours.dequantize().equal(exact.bfloat16())
    ours = QuantizedWeight.from_codes(codes, scales[0, 0], format="fp8")
    assert ours.dequantize().equal((codes.float() * scales[0, 0]).bfloat16())
    shared = QuantizedWeight.from_float(exact.half(), "fp8", group="block").to_codes().scales
    assert shared.unique().numel() == 6


PRODUCTS = {
    "F.linear": lambda x, w, b: F.linear(x, weight=w, bias=b),
    "matmul": lambda x, w, b: x.transpose(0, 1) @ w.T,
    "vector": lambda x, w, b: x[0, 0] @ w.t(),
    "on the left": lambda x, w, b: w @ x[0].T,
    "along N": lambda x, w, b: torch.mm(b[None], w),
    "addmm": lambda x, w, b: torch.addmm(b, x[0], w.mT),
    "gemm": lambda x, w, b: cutegemm.gemm(x, w.T, bias=b, activation="relu"),
    "linear": lambda x, w, b: cutegemm.linear(x, w, b, activation="gelu", gamma=b, residual=b),
    "gated_linear": lambda x, w, b: cutegemm.gated_linear(x, *w.chunk(2), b_up=b[:64]),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", PRODUCTS)
def test_every_spelling_of_a_product(name, mode):
    x, w, b = randn(2, 3, 32), quantized(128), randn(128)
    with mode():
        torch.testing.assert_close(PRODUCTS[name](x, w, b), PRODUCTS[name](x, w.dequantize(), b))


@DEVICES
def test_groups_of_rows_and_a_gated_pair(where):
    experts = QuantizedWeight.from_float(randn(3, 64, 128, device=where))
    x, offs = randn(9, 128, device=where), torch.tensor([2, 2, 9], device=where).int()
    exact = x.double() @ experts.dequantize().double().mT
    result = cutegemm.grouped_gemm(x, experts.mT, offs)
    assert error(result, torch.cat([exact[0, :2], exact[2, 2:]])) < ROUNDING
    result = cutegemm.gated_linear(x, experts[0], experts[1])
    assert error(result, F.silu(exact[0]) * exact[1]) < ROUNDING


def test_a_pair_in_two_formats_is_gated():
    x, gate, up = randn(5, 32), quantized(), quantized(format="int8")
    exact = F.silu(x.double() @ gate.dequantize().double().T) * (
        x.double() @ up.dequantize().double().T
    )
    assert error(cutegemm.gated_linear(x, gate, up), exact) < 2 * ROUNDING


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_a_layer_changes_type_and_follows_autocast(format):
    layer, x = layer_with(quantized(format=format)), torch.randn(5, 32)
    before, exact = layer.weight.dequantize(), layer(x.bfloat16())
    assert layer.half().weight.dtype == torch.half and isinstance(layer.weight, nn.Parameter)
    assert error(layer.weight.dequantize(), before) < ROUNDING
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).equal(exact)


@pytest.mark.parametrize("where", ["meta", pytest.param("cuda", marks=pytest.mark.hopper)])
def test_a_layer_moves(where):
    layer = layer_with(quantized())
    moved = copy.deepcopy(layer).to(where)
    assert moved.weight.packed.device.type == where and layer.weight.packed.is_cpu
    assert moved(randn(5, 32, device=where)).shape == (5, 48)
    assert where == "meta" or same(moved.cpu().weight, layer.weight)


def test_copies_are_apart_and_writes_take_effect():
    layer, other = layer_with(quantized()), layer_with(quantized())
    twin, view, file = copy.deepcopy(layer), layer.weight.T, io.BytesIO()
    torch.save(other.state_dict(), file)
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert same(layer.weight, other.weight) and same(view.T, other.weight)
    assert isinstance(twin.weight, nn.Parameter) and not same(twin.weight, other.weight)
    layer.weight.data = new = quantized(format="fp8")
    assert same(layer.weight, new)
    assert isinstance(pickle.loads(pickle.dumps(layer)).weight, nn.Parameter)


WRITES = {
    "copy_ of floats": lambda w: w.copy_(weight()),
    "copy_ of another format": lambda w: w.copy_(quantized(format="nf4")),
    "load_state_dict": lambda w: layer_with(w).load_state_dict({"weight": weight()}, strict=False),
    "+=": lambda w: w.data.__iadd__(weight()),
    "an element": lambda w: w.__setitem__((0, 0), 1),
    "a row": lambda w: w[0].zero_(),
    "a flat view": lambda w: w.view(-1).zero_(),
    "data": lambda w: setattr(w, "data", weight()),
    "out": lambda w: torch.mul(weight(), 2, out=w),
    "our out": lambda w: cutegemm.gemm(weight(), weight(32), out=w),
    "init": nn.init.normal_,
    "foreach": lambda w: torch._foreach_mul_([w], 2),
}


@pytest.mark.parametrize("name", WRITES)
def test_any_other_write_raises(name):
    before = copy.deepcopy(ours := quantized())
    with pytest.raises(RuntimeError, match="QuantizedWeight"):
        WRITES[name](ours)
    assert same(ours, before)


def stored_weights():
    """What the stored file holds."""
    codes, scales = torch.arange(99).view(3, 33) * 7 % 16, torch.arange(1.0, 10).view(3, 3) / 4
    groups = torch.arange(33).flip(0) // 16
    return {
        "int4": QuantizedWeight.from_codes(codes, scales, codes[:, :3], "int4", 16, groups),
        "fp8": QuantizedWeight.from_codes(codes.to(E4M3), scales[:, :1].half(), format="fp8").T,
        "bias": scales[0],
    }


def test_version_1_is_read_and_is_laid_out_as_documented():
    loaded, expected = load_weights(STORED), stored_weights()
    assert loaded.keys() == expected.keys() and loaded.pop("bias").equal(expected["bias"])
    assert all(same(x, expected[name]) for name, x in loaded.items())
    with safe_open(STORED, "pt") as file:
        assert file.get_tensor("int4.codes")[0, :2].tolist() == [0x70, 0x5E]
        assert json.loads(file.metadata()["cutegemm:int4"])["version"] == 1


def test_files_are_neither_overwritten_nor_misread(tmp_path):
    save_file({}, path := tmp_path / "file", {"cutegemm:w": '{"version": 2}'})
    with pytest.raises(FileExistsError):
        save_weights({}, path)
    with pytest.raises(ValueError, match="version 2"):
        load_weights(path)
    with pytest.raises(RuntimeError, match="save_weights"):
        save_file({"w": quantized()}, path)


CODES, SCALES = torch.zeros(8, 64, dtype=torch.int8), torch.ones(8, 2)
from_codes, from_float = QuantizedWeight.from_codes, QuantizedWeight.from_float
REFUSALS = {
    "from 0 to 15": lambda: from_codes(CODES - 1, SCALES),
    "zeros of int4": lambda: from_codes(CODES, SCALES, 16),
    "zeros has shape": lambda: from_codes(CODES, SCALES, CODES),
    "no zero points": lambda: from_codes(CODES, SCALES, 3, "nf4"),
    r"scales has shape \(8, 8\)": lambda: from_codes(CODES, torch.ones(8, 8)),
    r"scales has shape \(3, 2\)": lambda: from_codes(CODES, torch.ones(3, 2)),
    r"scales has shape \(8, 2\)": lambda: from_codes(CODES, SCALES, format="nvfp4"),
    "scales is on meta": lambda: from_codes(CODES, SCALES.to("meta")),
    "not finite in torch.float16": lambda: from_codes(CODES, SCALES * 1e6, dtype=torch.half),
    "pass torch.float8_e4m3fn": lambda: from_codes(CODES, SCALES, format="fp8"),
    "put 32 of the 64": lambda: from_codes(CODES, SCALES, column_groups=CODES[0]),
    "format is 'int3'": lambda: from_float(weight(), "int3"),
    "group is 24": lambda: from_float(weight(), group=24),
    "NaN or an infinity": lambda: from_float(weight() / 0, "mxfp4"),
    "not in torch.float32": lambda: quantized().float(),
    r"pass \(\.\.\., 32\)": lambda: F.linear(randn(2, 30), quantized()),
    "x is torch.float32": lambda: F.linear(torch.randn(2, 32), quantized()),
    "along the K": lambda: cutegemm.linear(randn(2, 32), quantized(32).T),
    "takes no alpha": lambda: cutegemm.gemm(randn(2, 32), quantized().T, alpha=2),
    "pass another of the same": lambda: cutegemm.gated_linear(randn(2, 32), quantized(), weight()),
    "use its dequantize": lambda: cutegemm.gated_linear(randn(2, 32), weight(), quantized()),
    "freeze it": lambda: F.linear(randn(2, 32), nn.Parameter(quantized())),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused(message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        REFUSALS[message]()
