"""`cutegemm bench rows` and `loss`: their check, their file and their tables."""

from dataclasses import replace

import pytest

from cutegemm.bench.reports import Results
from cutegemm.bench.results import Outcome, Rates
from cutegemm.bench.rows import contenders, measure, results
from cutegemm.bench.rows.suites import SUITES
from cutegemm.cli import main


@pytest.mark.parametrize(
    "case", [SUITES["rows"][0], *SUITES["rows-train"], SUITES["loss"][0]], ids=str
)
def test_a_wrong_contender_is_found_out(case, monkeypatch):
    def a_little_off(function):
        return lambda x, **others: function(x + 0.1 * x.roll(1, -1), **others)

    monkeypatch.setattr(contenders, "_compiled", a_little_off)
    monkeypatch.setattr(measure, "EXACT_TOKENS", 16)
    case = replace(case, rows=40, width=64, vocabulary=min(case.vocabulary, 99))
    outcomes = measure.measure(case, rounds=0, device="cpu").outcomes
    assert outcomes["Inductor"].failure.startswith("wrong result")
    assert 0 < outcomes["cutegemm"].error < 2**-7


def test_stored_results_are_shown(tmp_path, capsys):
    def row(case, ours, theirs):
        figures = {"cutegemm": ours, "Inductor": theirs}
        return results.Row(case, {name: Outcome(name, **each) for name, each in figures.items()})

    timed, _, untimed, _ = SUITES["loss"]
    rows = [
        row(timed, {"seconds": 2e-3}, {"seconds": 3e-3}),
        row(untimed, {"extra_bytes": 123 * 2**20}, {"extra_bytes": 984 * 2**20}),
    ]
    path = tmp_path / "run.json"
    path.write_text(results.REPORTS.to_json(Results({}, Rates(1e15, 3e12), {"loss": rows})))
    assert main(["bench", "loss", "--show", str(path)]) == 0
    out = capsys.readouterr().out
    assert "Against Inductor: 1.500x" in out and "65536×50257×768 123 984 0.12" in " ".join(
        out.split()
    )
    assert main(["bench", "rows", "--show", str(path)]) == 2


def test_with_no_gpu_the_plans_are_shown(monkeypatch, capsys):
    monkeypatch.setattr("cutegemm.cli.suites.missing_gpu", lambda: "there is none")
    monkeypatch.delenv("CUTEGEMM_REQUIRE_GPU", raising=False)
    assert main(["bench", "rows", "rows-train", "loss"]) == 0
    out = capsys.readouterr().out
    assert "in shared memory" in out and "Not run" in out
