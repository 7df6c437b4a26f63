import pytest
import torch
import torch.nn.functional as F

from cutegemm import gemm, linear
from tests.integration.cases import CASES, error, normal, results


@pytest.mark.parametrize("case", ["linear, gelu", "swiglu", "experts stored as weights"])
def test_float32_tensors_train_under_autocast(case, device):
    case = CASES[case]
    inputs = case.inputs(device, torch.float32)
    grad = torch.randn_like(case.theirs(*inputs)).bfloat16()
    exact = results(case.theirs, [x.double() for x in inputs], grad)
    autocast = torch.autocast(device, torch.bfloat16)
    ours, eager = (results(autocast(f), inputs, grad) for f in (case.ours, case.theirs))
    assert [x.dtype for x in ours] == [torch.bfloat16] + [torch.float32] * len(inputs)
    for got, peer, truth in zip(ours, eager, exact, strict=True):
        assert error(got, truth) <= 1.5 * error(peer, truth)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("weight", [torch.float32, torch.bfloat16])
def test_the_result_has_the_type_of_f_linears(dtype, weight, log):
    x, weight = normal(8, 8, dtype=torch.float32), normal(8, 8, dtype=weight)
    with torch.autocast("cpu", dtype):
        assert linear(x, weight).dtype == F.linear(x, weight).dtype == dtype


def test_c_follows_the_result_and_the_bias_is_left(log):
    a, bias, c = (normal(*shape, dtype=torch.float32) for shape in ((8, 8), (8,), (8, 8)))
    with torch.autocast("cpu"):
        gemm(a, a, bias=bias, c=c)
        gemm(a, a, bias=bias, c=c, out_dtype=torch.float32)
    seen = [(keywords["bias"].dtype, keywords["c"].dtype) for _, _, keywords in log]
    assert seen == [(torch.float32, torch.bfloat16), (torch.float32, torch.float32)]


def test_what_torch_does_not_cast_is_not_cast(log):
    single, double = normal(8, 8, dtype=torch.float32), normal(8, 8, dtype=torch.float64)
    with torch.autocast("cpu"):
        with pytest.raises(TypeError, match=r"weight is torch\.float64"):
            linear(single, double)
        with pytest.raises(TypeError, match=r"but b is torch\.bfloat16"):
            gemm(single, normal(8, 8), out=normal(8, 8))
        with torch.autocast("cpu", enabled=False):
            assert linear(single, single).dtype == torch.float32
