"""Each error names the argument, the cause and the remedy, and comes before any write."""

import pytest
import torch
from reference import integers, meta, normal

from cutegemm.calls import gemm, linear
from cutegemm.calls.overlap import check_apart, check_distinct_elements
from cutegemm.calls.request import GEMM, Request

A, B = meta(4, 8), meta(8, 16)
CPU = torch.zeros(8, 8, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": [[1.0]]}, TypeError, "a is a list: pass a torch.Tensor"),
        ({"b": None}, TypeError, "b is a NoneType"),
        ({"bias": 1.0}, TypeError, "bias is a float"),
        ({"a": CPU.to_sparse()}, TypeError, "a is sparse.*dense"),
        ({"a": A.float()}, TypeError, r"a is torch.float32.*a.bfloat16\(\)"),
        ({"b": B.half()}, TypeError, r"a is torch.bfloat16 but b is torch.float16.*b.to\(a.dtype"),
        ({"c": meta(4, 16, dtype=torch.int32)}, TypeError, "c is torch.int32: use one of"),
        ({"out_dtype": torch.float64}, TypeError, "out_dtype is torch.float64: use one of"),
        ({"out_dtype": "float32"}, TypeError, "out_dtype is 'float32': use one of"),
        ({"out": meta(4, 16), "out_dtype": torch.float32}, TypeError, "out is .* but out_dtype"),
        ({"a": meta()}, ValueError, "a is a scalar"),
        ({"a": meta(2**31, 8)}, ValueError, "a has shape.*cut it"),
        ({"b": meta(9, 16)}, ValueError, r"disagree on K: b must be \(..., 8, N\)"),
        ({"a": meta(2, 4, 8), "b": meta(3, 8, 16)}, ValueError, "batches do not broadcast"),
        ({"bias": meta(4)}, ValueError, r"bias has shape \(4,\).*shape \(16,\)"),
        ({"c": meta(2, 4, 16)}, ValueError, r"c has shape \(2, 4, 16\).*\(4, 16\)"),
        ({"out": meta(16, 4)}, ValueError, r"out has shape \(16, 4\) but the result has \(4, 16"),
        ({"activation": "tanh"}, ValueError, "'tanh' is unknown: pass one of 'relu', 'gelu'"),
        ({"activation": ["relu"]}, TypeError, "activation is a list"),
        ({"activation": torch.relu}, TypeError, "cannot be traced.*CuTe DSL function"),
        ({"activation": lambda x: (x, x)}, TypeError, "cannot be traced"),
        ({"alpha": torch.ones(())}, TypeError, "alpha is a Tensor: pass a real Python number"),
        ({"beta": "1"}, TypeError, "beta is a str"),
        ({"a": CPU, "b": CPU}, ValueError, "a is on cpu, and cutegemm runs on a Hopper GPU only"),
    ],
)
def test_gemm_refuses(arguments, error, message):
    with pytest.raises(error, match=message):
        gemm(**{"a": A, "b": B, **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": B}, r"x has shape \(4, 8\) and weight has \(8, 16\).*must be \(N, 8\)"),
        ({"weight": meta(2, 16, 8)}, "call gemm for a batch"),
        ({"weight": B.T, "residual": meta(3, 16)}, "residual has shape"),
    ],
)
def test_linear_uses_its_own_names(arguments, message):
    with pytest.raises(ValueError, match=message):
        linear(A, **arguments)


def test_overlap_is_exact():
    buffer = torch.zeros(8, 24, dtype=torch.bfloat16)
    left, middle, shifted = buffer[:, :8], buffer[:, 8:16], buffer[:, 7:15]
    check_apart(Request(GEMM, left, CPU, c=buffer[:, 8:16]), out=middle)
    for name in ("a", "b", "c", "bias"):
        with pytest.raises(ValueError, match=f"out overlaps {name}.*{name}.clone"):
            check_apart(Request(GEMM, **{"a": CPU, "b": CPU, name: shifted}), out=middle)
    with pytest.raises(ValueError, match="out overlaps c"):
        check_apart(Request(GEMM, CPU, CPU, c=middle.T), out=middle)


def test_an_out_whose_elements_coincide_is_refused():
    check_distinct_elements(CPU.T[::2])
    for out in (CPU[:1].expand(8, 8), CPU.as_strided((4, 4), (2, 1))):
        with pytest.raises(ValueError, match="may share memory"):
            check_distinct_elements(out)


@pytest.mark.hopper
def test_a_refused_call_writes_nothing():
    a, b = integers(64, 64), integers(64, 64)
    gemm(a, b, out=torch.empty_like(a))  # the overlap must be seen on the short path too
    before = a.clone()
    with pytest.raises(ValueError, match="out overlaps a"):
        gemm(a, b, out=a)
    with pytest.raises(ValueError, match=r"bias is on cpu.*bias.cuda\(\)"):
        gemm(b, b, bias=b[0].cpu(), out=a)
    assert torch.equal(a, before)


@pytest.mark.hopper
def test_a_gradient_is_refused_and_not_dropped():
    x, weight = normal(64, 64), torch.nn.Parameter(normal(64, 64))
    with torch.no_grad():
        assert not linear(x, weight).requires_grad
    with pytest.raises(RuntimeError, match=r"weight requires a gradient.*torch.no_grad"):
        linear(x, weight)


@pytest.fixture
def fake_gpus(monkeypatch):
    """Tensors that claim to be on any GPU, of a machine with an H100 and an A100."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda i: [(9, 0), (8, 0)][i])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda i: ["H100", "A100"][i])

    def on(index):
        claims = {"is_cuda": True, "device": torch.device("cuda", index)}
        return meta(24, 24).as_subclass(type("Claimed", (torch.Tensor,), claims))

    return on


def test_two_devices_are_refused(fake_gpus):
    with pytest.raises(ValueError, match=r"b is on cuda:1 but a is on cuda:0: pass b.to\(a.dev"):
        gemm(fake_gpus(0), fake_gpus(1))


def test_another_generation_is_refused(fake_gpus):
    with pytest.raises(
        RuntimeError, match=r"A100 has compute capability 8.0.*Hopper.*torch.matmul"
    ):
        gemm(fake_gpus(1), fake_gpus(1))
