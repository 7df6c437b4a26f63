"""Each error names the argument, the cause and the remedy, and comes before any write."""

import functools

import pytest
import torch
from reference import integers

from cutegemm import gemm, linear
from cutegemm.ops import define


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


A, B = zeros(4, 8), zeros(8, 16)
CPU = torch.zeros(8, 8, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": [[1.0]]}, TypeError, "a is a list: pass a torch.Tensor"),
        ({"b": None}, TypeError, "b is a NoneType"),
        ({"bias": 1.0}, TypeError, "bias is a float"),
        ({"a": CPU.to_sparse()}, TypeError, "a is sparse.*dense"),
        ({"a": A.float()}, TypeError, r"a is torch.float32 but b is torch.bfloat16"),
        ({"b": B.half()}, TypeError, r"a is torch.bfloat16 but b is torch.float16.*b.to\(a.dtype"),
        ({"c": zeros(4, 16, dtype=torch.int32)}, TypeError, "c is torch.int32: use one of"),
        ({"out_dtype": torch.float64}, TypeError, "out_dtype is torch.float64: use one of"),
        ({"out_dtype": "float32"}, TypeError, "out_dtype is 'float32': use one of"),
        ({"out": zeros(4, 16), "out_dtype": torch.float32}, TypeError, "out is .* but out_dtype"),
        ({"a": zeros()}, ValueError, "a is a scalar"),
        ({"a": zeros(1, 8).expand(2**31, 8)}, ValueError, "a has shape.*cut it"),
        ({"b": zeros(9, 16)}, ValueError, r"disagree on K: b must be \(..., 8, N\)"),
        ({"a": zeros(2, 4, 8), "b": zeros(3, 8, 16)}, ValueError, "batches do not broadcast"),
        ({"bias": zeros(4)}, ValueError, r"bias has shape \(4,\).*shape \(16,\)"),
        ({"c": zeros(2, 4, 16)}, ValueError, r"c has shape \(2, 4, 16\).*\(4, 16\)"),
        ({"out": zeros(16, 4)}, ValueError, r"out has shape \(16, 4\) but the result has \(4, 16"),
        ({"activation": "tanh"}, ValueError, "'tanh' is unknown: pass one of 'relu', 'gelu'"),
        ({"activation": ["relu"]}, TypeError, "activation is a list"),
        ({"activation": torch.relu}, TypeError, "cannot be traced.*CuTe DSL function"),
        ({"activation": lambda x: (x, x)}, TypeError, "cannot be traced"),
        ({"alpha": torch.ones(())}, TypeError, "alpha is a Tensor: pass a real Python number"),
        ({"beta": "1"}, TypeError, "beta is a str"),
        ({"activation": lambda x: 2 * x}, ValueError, "only on a Hopper GPU, not on cpu"),
    ],
)
def test_gemm_refuses(arguments, error, message):
    with pytest.raises(error, match=message):
        gemm(**{"a": A, "b": B, **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": B}, r"x has shape \(4, 8\) and weight has \(8, 16\).*must be \(N, 8\)"),
        ({"weight": zeros(2, 16, 8)}, "call gemm for a batch"),
        ({"weight": B.T, "residual": zeros(3, 16)}, "residual has shape"),
    ],
)
def test_linear_uses_its_own_names(arguments, message):
    with pytest.raises(ValueError, match=message):
        linear(A, **arguments)


def test_overlap_is_exact():
    buffer = torch.zeros(8, 24, dtype=torch.bfloat16)
    left, middle, shifted = buffer[:, :8], buffer[:, 8:16], buffer[:, 7:15]
    gemm(left, CPU, c=buffer[:, 8:16], out=middle)
    for name in ("a", "b", "c", "bias"):
        with pytest.raises(ValueError, match=f"out overlaps {name}.*{name}.clone"):
            gemm(**{"a": CPU, "b": CPU, name: shifted}, out=middle)
    with pytest.raises(ValueError, match="out overlaps c"):
        gemm(CPU, CPU, c=middle.T, out=middle)


def test_an_out_whose_elements_coincide_is_refused():
    gemm(CPU[:4], CPU, out=zeros(8, 8).T[::2])
    for out in (zeros(1, 8).expand(8, 8), zeros(8, 8).as_strided((8, 8), (2, 1))):
        with pytest.raises(ValueError, match="may share memory"):
            gemm(CPU, CPU, out=out)


@pytest.mark.hopper
def test_a_refused_call_writes_nothing():
    a, b = integers(64, 64), integers(64, 64)
    gemm(a, b, out=torch.empty_like(a))  # the overlap must be seen on the short path too
    before = a.clone()
    with pytest.raises(ValueError, match="out overlaps a"):
        gemm(a, b, out=a)
    with pytest.raises(ValueError, match=r"bias is on cpu.*bias.to\(a.device\)"):
        gemm(b, b, bias=b[0].cpu(), out=a)
    assert torch.equal(a, before)


@pytest.mark.hopper
def test_another_generation_computes_in_torch_with_one_warning(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(define, "_has_kernels", functools.cache(define._has_kernels.__wrapped__))
    monkeypatch.delattr(define, "context_id")
    define.forget_calls()
    a, b = integers(24, 24), integers(24, 24)
    with pytest.warns(UserWarning, match="plain torch.*compute capability 8.0") as warned:
        results = gemm(a, b), linear(a, b.T)
    define.forget_calls()
    assert len(warned) == 1
    assert all(torch.equal(result, (a.float() @ b.float()).bfloat16()) for result in results)


def test_an_empty_out_may_have_any_strides():
    out = torch.empty_strided((2, 0, 16), (1, 16, 1), dtype=torch.bfloat16)
    assert gemm(out.new_empty(2, 0, 8), out.new_empty(8, 16), out=out).shape == out.shape
