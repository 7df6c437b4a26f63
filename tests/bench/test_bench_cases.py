"""Cases, suites and their operands."""

import hashlib
import math
import statistics

import pytest
import torch

from cutegemm.bench.case import LAYOUTS, Case
from cutegemm.bench.operands import make_operands
from cutegemm.bench.suites import SUITES, random_cases


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"m": 0}, "at least 1"),
        ({"k": -8}, "at least 1"),
        ({"dtype": "fp64"}, "dtype must be"),
        ({"layout": "tn"}, "layout must be"),
        ({"activation": "tanh"}, "activation must be"),
    ],
)
def test_a_bad_case_is_refused(fields, words):
    with pytest.raises(ValueError, match=words):
        Case(**{"m": 8, "n": 8, "k": 8} | fields)


def test_a_label_names_only_what_differs_from_the_default():
    assert str(Case(1, 2, 3)) == "1×2×3"
    assert (
        str(Case(1, 2, 3, "fp16", "cr", True, True, "relu")) == "1×2×3 fp16 cr bias+residual+relu"
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(16, 24, 40), (3, 24, 40), (16, 3, 40), (16, 24, 3)])
def test_a_case_describes_its_operands(shape, layout):
    case = Case(*shape, layout=layout, bias=True, residual=True)
    a, b, _, c = operands = make_operands(case, "meta")[:4]
    assert (a @ b).shape == c.shape == shape[:2]
    assert layout == "".join("r" if x.stride(1) == 1 else "c" for x in (a, b))
    assert case.input_bytes == sum(x.nbytes for x in operands)
    assert case.output_bytes == c.nbytes
    assert case.aligned == all(max(x.stride()) % 8 == 0 for x in (a, b, c))


def test_the_product_has_unit_variance():
    case = Case(64, 64, 1024, dtype="fp16")
    a, b, bias, c, *_ = make_operands(case, "cpu", torch.Generator().manual_seed(0))
    assert (a.dtype, bias, c) == (torch.float16, None, None)
    assert float((a.float() @ b.float()).std()) == pytest.approx(1, abs=0.05)


def test_only_the_odd_suite_is_misaligned():
    for name, cases in SUITES.items():
        assert {case.aligned for case in cases} == {name != "odd"}
        assert len(set(cases)) == len(cases)


def test_random_shapes_are_log_uniform_within_their_bounds():
    cases = random_cases(4000, seed=1)
    assert (min(c.m for c in cases), min(c.n for c in cases)) == (1, 256)
    assert 15000 < max(max(c.m, c.n, c.k) for c in cases) <= 16384
    assert 2**37 < max(c.flops // 2 for c in cases) <= 2**38
    assert statistics.mean(math.log2(c.m) for c in cases) == pytest.approx(7, abs=0.3)
    assert statistics.mean(math.log2(c.k) for c in cases) == pytest.approx(11, abs=0.15)


def test_the_random_suite_never_changes():
    """Stored runs are compared shape by shape."""
    assert len(SUITES["random"]) == 200
    digest = hashlib.sha256(" ".join(map(str, SUITES["random"])).encode()).hexdigest()
    assert digest[:16] == "40397933e17dd376"
