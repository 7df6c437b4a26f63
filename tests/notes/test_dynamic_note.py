"""What is particular to note 09: the shares of K, the planner, its fit and every plan on a GPU."""

import importlib
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cutegemm.lab.folders import ROOT, scripts
from cutegemm.lab.kernel import import_kernel
from cutegemm.lab.note import LabError
from cutegemm.lab.operands import check, make_operands

FOLDER = ROOT / "09-dynamic-shapes"
KERNEL = import_kernel(scripts(FOLDER)["dsl"])
port, model = map(importlib.import_module, ("cutedsl_dynamic_shapes", "cost_model"))
shapes = st.tuples(*[st.integers(1, 50_000)] * 3)


@pytest.fixture
def fit(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module("fit")


@given(st.integers(1, 500), st.sampled_from(model.SPLITS))
def test_the_shares_cover_each_step_once(steps, split):
    shares = [port.share(steps, rank, split) for rank in range(split)]
    assert [first + i for first, count in shares for i in range(count)] == list(range(steps))
    assert max(count for _, count in shares) == model.Plan(64, 64, split).steps((1, 8, 64 * steps))


@given(shapes, st.sampled_from(model.PLANS))
def test_a_shape_gets_a_shortlisted_kernel_unless_a_flag_overrules(shape, plan):
    assert model.choose(shape) in model.KERNELS
    assert model.choose(shape, *plan) == plan
    assert model.choose(shape, split=plan.split).split == plan.split


def test_the_model_is_what_the_stored_sweep_gives(fit):
    sweep = fit.results.read()
    assert fit.fit(sweep.others) == model.H100
    kernels = fit.shortlist([row.shape for row in sweep.rows], model.H100, len(model.KERNELS))
    assert sorted(kernels) == sorted(model.KERNELS)


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 1, "microseconds": 3}'])
def test_a_damaged_sweep_is_refused(fit, text, tmp_path):
    (path := tmp_path / "sweep.json").write_text(text)
    with pytest.raises(LabError, match=r"sweep\.json"):
        fit.results.read(path)


@pytest.mark.hopper
@pytest.mark.parametrize("plan", [(64, 64, 8), (64, 256, 3), (128, 64, 2)], ids=str)
def test_a_split_is_right_at_the_edges_and_repeats_its_bits(plan):
    fused = KERNEL.note.cases[-1]
    launch = KERNEL.load(KERNEL.note.spec(fused, model.Plan(*plan)._asdict()))
    for m, n, k in [(1, 8, 8), (130, 264, 72), fused.shape]:
        operands = make_operands(case := replace(fused, m=m, n=n, k=k))
        assert check(launch, case, operands).passed
    launch(operands)
    first = operands.out.clone()
    for _ in range(100):
        operands.out.zero_()
        launch(operands)
        assert torch.equal(operands.out, first)
