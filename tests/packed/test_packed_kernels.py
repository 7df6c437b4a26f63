"""The kernels for packed weights against their references: in the emulator, and on the GPU."""

import pytest
import torch

from cutegemm.bench.choices import runner
from cutegemm.kernels.gemm.packing import Packing
from cutegemm.kernels.gemm.plan import Choice
from cutegemm.kernels.gemm.planner.packed import MOST_ROWS, list_packed
from cutegemm.lab.library import emulate_plain, emulate_product, small_gpu
from cutegemm.ops.packed_linear import PackedLinear, Unpack, packed_linear, unpack_weight
from cutegemm.ops.packed_weights import dequantize, pack, unpack
from cutegemm.runtime.compiler import compile_kernels
from cutegemm.runtime.device import H100_SXM

BF16, FP16 = torch.bfloat16, torch.float16
FORMATS = [
    ("int4/128", BF16),
    ("int4/16/zeros", FP16),
    ("nf4/64", BF16),
    ("fp4/32", FP16),
    ("int8/128/zeros", BF16),
    ("fp8/128", FP16),
]
formats = pytest.mark.parametrize(("packing", "dtype"), FORMATS, ids=str)
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])


def parts_of(packing, shape, dtype, exact=False):
    """Codes, scales and zero points. With `exact`, every sum of products is exact in float32."""
    packing, groups = Packing.parse(packing), -(-shape[-1] // Packing.parse(packing).group)
    codes = torch.randint(2**packing.bits, shape, dtype=torch.uint8)
    if packing.code == "fp8":
        codes = (
            torch.randint(-8, 9, shape).to(torch.float8_e4m3fn).view(torch.uint8)
            if exact
            else codes
        )
        codes[codes & 127 == 127] = 0  # which is NaN
    scales = torch.randn(*shape[:-1], groups)
    scales = (scales.sign() * 2.0 ** torch.randint(-1, 1, scales.shape) if exact else scales).to(
        dtype if packing.bits == 4 else torch.float32
    )
    zeros = torch.randint(2**packing.bits, scales.shape, dtype=torch.uint8)
    return codes, scales, zeros if packing.zeros else None, packing


def weight(packing, *shape, dtype=BF16, device="cpu"):
    return pack(*parts_of(packing, shape, dtype, exact=True)).to(device)


def integers(*shape, dtype=BF16, device="cpu"):
    return torch.randint(-2, 3, shape).to(device, dtype)


@formats
def test_packing_loses_nothing(packing, dtype):
    *parts, parsed = parts_of(packing, (2, 70, 300), dtype)
    packed = pack(*parts, parsed)
    assert packed.shape == (2, *parsed.shape(70, 300))
    torch.testing.assert_close(unpack(packed, parsed, 70, 300, dtype), parts, rtol=0, atol=0)


@devices
@formats
def test_unpacking_has_the_references_bits(packing, dtype, device):
    parts = parts_of(packing, (2, 70, 301), dtype)
    arguments = pack(*parts).to(device), packing, 70, 301, dtype
    if device == "cuda":
        found = unpack_weight(*arguments)
    else:
        call = Unpack(*arguments)
        (found,), _ = emulate_plain(call, *compile_kernels(call.kernels(H100_SXM)))
    assert torch.equal(found.cpu(), dequantize(*parts, dtype))


def plain(packing, dtype, m, n, k, device):
    x, w = (
        integers(m, k, dtype=dtype, device=device),
        weight(packing, n, k, dtype=dtype, device=device),
    )
    bias, c = (integers(*shape, dtype=dtype, device=device) for shape in ((n,), (m, n)))
    return PackedLinear(x, w, packing, n, None, "relu", bias, None, c)


def by_columns(packing, dtype, m, n, k, device):
    call = plain(packing, dtype, m, n, k, device)
    call.a = integers(k, m + -m % 8, dtype=dtype, device=device)[:, :m].T
    return call


def gated(packing, dtype, m, n, k, device):
    call = plain(packing, dtype, m, n, k, device)
    call.up, call.up_bias, call.c = (
        weight(packing, n, k, dtype=dtype, device=device),
        call.bias,
        None,
    )
    return call


def grouped(packing, dtype, m, n, k, device):
    offs = torch.tensor([0, 3, 3, m - 9, m - 2], dtype=torch.int32, device=device)
    x, w = (
        integers(m, k, dtype=dtype, device=device),
        weight(packing, 5, n, k, dtype=dtype, device=device),
    )
    return PackedLinear(x, w, packing, n, offs=offs)


def assert_exact(call, tile, splits):
    call.validate()
    config = list_packed(call.plan(H100_SXM).problem.signature())[tile]
    if call.a.is_cuda:
        (found,) = runner(call, Choice(config, True, splits))(call)
    else:
        plan = call.plan(small_gpu(8), Choice(config, True, splits))
        (binaries,) = compile_kernels([plan.spec.kernel])
        main = binaries.machine_code()[0]
        assert not (main.spills or main.wgmma_serialised)
        (found,), _ = emulate_product(call, plan, binaries)
    assert torch.equal(found, call.reference()[0].to(found.dtype))


@pytest.mark.parametrize(
    ("make", "packing", "tile"),
    [
        (plain, "int4/32/zeros", 0),
        pytest.param(by_columns, "int4/128", 0, marks=pytest.mark.sweep),
        pytest.param(gated, "int4/128", 2, marks=pytest.mark.sweep),
        pytest.param(grouped, "fp8/128", 1, marks=pytest.mark.sweep),
    ],
)
def test_exact_in_the_emulator(make, packing, tile):
    assert_exact(make(packing, BF16, 21, 136, 1304 if tile == 0 else 392, "cpu"), tile, 1 + tile)


@pytest.mark.hopper
@pytest.mark.parametrize("tile", range(3))
@pytest.mark.parametrize(
    ("make", "packing", "dtype"),
    [
        *((plain, *each) for each in FORMATS if each[0] != "nf4/64"),
        (by_columns, "int4/128", BF16),
        (gated, "int4/128", BF16),
        (grouped, "int4/128", BF16),
    ],
)
def test_exact_in_every_kernel(make, packing, dtype, tile):
    for shape, splits in (((13, 200, 72), 1), ((150, 1096, 4304), 3), ((13, 72, 16512), 8)):
        assert_exact(make(packing, dtype, *shape, "cuda"), tile, splits)


@devices
@pytest.mark.parametrize("rows", [(), (0,), (3, 5), (MOST_ROWS + 1,)])
@pytest.mark.parametrize("k", [203, 256])
def test_any_rows_as_planned(rows, k, device):
    x, w = integers(*rows, k, device=device), weight("int4/128", 101, k, device=device)
    values = dequantize(*unpack(w, Packing("int4", 128), 101, k, BF16), Packing("int4", 128), BF16)
    assert torch.equal(
        packed_linear(x, w, "int4/128", 101), (x.float() @ values.float().T).bfloat16()
    )


@pytest.mark.hopper
@pytest.mark.parametrize("make", [gated, grouped])
def test_many_rows_go_through_an_unpacked_weight(make):
    call = make("int4/128", BF16, 6 * MOST_ROWS, 136, 392, "cuda")
    found = torch.ops.cutegemm.packed_linear(*call.arguments())
    assert call.plan(H100_SXM).problem.packing is None
    assert torch.equal(found, call.reference()[0].bfloat16())


@devices
def test_the_inputs_gradient_and_no_unpacked_weight_saved(device):
    x, bias = (integers(*shape, device=device).requires_grad_() for shape in ((3, 7, 200), (72,)))
    w, saved = weight("int4/128", 72, 200, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = packed_linear(x, w, "int4/128", 72, bias=bias, activation="relu")
    assert not any(each.shape == (72, 200) for each in saved)
    values, grad = (
        unpack_weight(w, "int4/128", 72, 200, BF16).float(),
        integers(3, 7, 72, device=device),
    )
    exact = (x.float() @ values.T + bias.float()).relu()
    found, expected = (torch.autograd.grad(y, (x, bias), grad.to(y)) for y in (out, exact))
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"packing": "int3/128"}, "packing is 'int3/128'"),
        ({"packing": "fp8/128/zeros"}, "packing is"),
        ({"columns": 300}, r"no weight of \(300, 256\)"),
        ({"x": integers(3, 600)}, "wrong width"),
        ({"offs": torch.zeros(1, dtype=torch.int32)}, "a matrix for each"),
    ],
)
def test_bad_input(changes, words):
    usual = {"x": integers(3, 256), "packed": weight("int4/128", 64, 256), "packing": "int4/128"}
    with pytest.raises(ValueError, match=words):
        packed_linear(**usual | {"columns": 64} | changes)
