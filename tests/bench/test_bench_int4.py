"""`cutegemm bench int4`: its check, its file and its table."""

from cutegemm.bench import int4
from cutegemm.bench.reports import Results
from cutegemm.bench.results import Outcome, Rates
from cutegemm.cli import main


def test_a_wrong_contender_is_found_out(monkeypatch):
    cublas = int4._cublas
    monkeypatch.setattr(int4, "_cublas", lambda x: cublas(x._replace(codes=x.codes ^ 1)))
    outcomes = int4.measure(int4.Case(3, 72, 256), rounds=0, device="cpu").outcomes
    assert outcomes[int4.CUBLAS].failure.startswith("wrong result")
    assert 0 < outcomes["cutegemm"].error < 2**-7


def test_stored_results_are_shown(tmp_path, capsys):
    times = {"cutegemm": 2e-5, int4.CUBLAS: 5e-5}
    row = int4.Row(int4.Case(1, 64, 256), {x: Outcome(x, seconds=t) for x, t in times.items()})
    path = tmp_path / "run.json"
    path.write_text(int4.REPORTS.to_json(Results({}, Rates(1e15, 3e12), {"int4": [row]})))
    assert main(["bench", "int4", "--show", str(path)]) == 0
    assert "Against cuBLAS in bf16: 2.500x" in capsys.readouterr().out


def test_with_no_gpu_the_plans_are_shown(monkeypatch, capsys):
    monkeypatch.setattr("cutegemm.cli.suites.missing_gpu", lambda: "there is none")
    monkeypatch.delenv("CUTEGEMM_REQUIRE_GPU", raising=False)
    assert main(["bench", "int4", "int4-prefill"]) == 0
    out = capsys.readouterr().out
    assert "K split in a cluster" in out and "unpacked first" in out
