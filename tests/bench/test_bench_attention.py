"""`cutegemm bench attention`: its check, its file and its tables."""

import pytest
import torch
import torch.nn.functional as F

from cutegemm.bench.attention import contenders, measure, results
from cutegemm.bench.attention.suites import SUITES, Case
from cutegemm.bench.reports import Results
from cutegemm.bench.results import Outcome, Rates
from cutegemm.cli import main


@pytest.mark.parametrize(
    "case", [Case(2, 4, 2, 40, 40, 16, True, True), Case(2, 4, 2, 1, 64, 16)], ids=str
)
def test_a_wrong_contender_is_found_out(case, monkeypatch):
    def stand_in(backend, case, q, k, v):
        scale = None if backend.name == "CUDNN_ATTENTION" else 0.26
        return F.scaled_dot_product_attention(
            q, k, v, is_causal=case.causal, scale=scale, enable_gqa=True
        )

    monkeypatch.setattr(contenders, "_torch", stand_in)
    monkeypatch.setattr(contenders, "has_flash_4", lambda: False)
    outcomes = measure.measure(case, rounds=0, device="cpu").outcomes
    assert outcomes.pop("FA-2").failure.startswith("wrong result")
    assert ("paged" in outcomes) == case.decodes
    assert all(0 < x.error < torch.finfo(torch.bfloat16).eps for x in outcomes.values())


def test_stored_results_are_shown(tmp_path, capsys):
    times = {"cutegemm": 2e-5, "paged": 1e-5, "cuDNN": 3e-5, "FA-2": 5e-5}
    outcomes = {name: Outcome(name, error=0.002, seconds=x) for name, x in times.items()}
    rows = {"attention-decode": [results.Row(SUITES["attention-decode"][0], outcomes)]}
    path = tmp_path / "run.json"
    path.write_text(results.REPORTS.to_json(Results({"gpu": "H100"}, Rates(1e15, 3e12), rows)))
    assert main(["bench", "attention-decode", "--show", str(path)]) == 0
    assert "Against the best peer: 1.500x" in capsys.readouterr().out
    assert main(["bench", "attention", "--show", str(path)]) == 2
    assert "no results for attention" in capsys.readouterr().err


def test_with_no_gpu_the_plans_are_shown(monkeypatch, capsys):
    monkeypatch.setattr("cutegemm.cli.suites.missing_gpu", lambda: "there is none")
    monkeypatch.delenv("CUTEGEMM_REQUIRE_GPU", raising=False)
    assert main(["bench", "attention-train"]) == 0
    out = capsys.readouterr().out
    assert "dkv" in out and "Not run" in out
