"""`cutegemm bench generate`, on a small model and the CPU, with its workers in this process."""

import json
from collections import deque

import pytest
import torch

from cutegemm.bench.generate import contender, race, results
from cutegemm.bench.generate.workload import INDUCTOR, OURS, Workload
from cutegemm.cli import main
from cutegemm.generation.decoder import Decoder

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 64}
SIZES |= {"num_hidden_layers": 1, "initializer_range": 0.1}
SMALL = Workload(SIZES, prompt=4, new=4, calls=3, longest=9, device="cpu")


class Here:
    def __init__(self, make):
        self.served, self.answers = make(), deque()
        self.answer, self.close = self.answers.popleft, self.answers.clear

    def ask(self, method):
        self.answers.append(getattr(self.served, method)())


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr(race, "Worker", Here)
    for variable in contender.CACHES:
        monkeypatch.setenv(variable, "")  # so that each is put back


def test_a_run_is_stored_and_shown(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch, "compile", lambda function, backend: function)
    outcomes = race.race(SMALL, rounds=2)
    assert list(outcomes) == [INDUCTOR, *OURS]
    for x in outcomes.values():
        assert (
            x.error < 0.05 and x.tokens_per_second and (x.stalls.calls, x.stalls.graphs) == (3, 0)
        )
    path = tmp_path / "run.json"
    path.write_text(results.to_json(results.Results({"gpu": "none"}, str(SMALL), outcomes)))
    assert results.load(path).outcomes == outcomes
    assert main(["bench", "generate", "--show", str(path)]) == 0
    assert "no kernels and no graph in 3 calls" in capsys.readouterr().out
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    assert main(["bench", "generate", "--show", str(path)]) == 2


def test_wrong_logits_get_no_time(monkeypatch):
    monkeypatch.setattr(Decoder, "step", lambda self, tokens: torch.ones(1, 64))
    outcomes = race.race(SMALL, rounds=1)
    assert not outcomes[INDUCTOR].failure
    assert all("from eager's" in outcomes[x].failure for x in OURS)
    assert not any(outcomes[x].tokens_per_second for x in OURS)


def test_a_new_graph_is_counted(log, tmp_path):
    ours = contender.Contender(SMALL, "cutegemm", tmp_path)
    ours.first_call()
    ours._model.model.layers[0].self_attn.scaling = 0.5
    assert ours.vary_lengths() == results.Stalls(0, 0, 1, None)
