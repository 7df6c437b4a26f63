"""Who gets a time and which: on the CPU with a scripted clock, and on a GPU for real."""

import pytest
import torch

from cutegemm.bench import measure as measuring
from cutegemm.bench.case import Case
from cutegemm.bench.measure import measure
from cutegemm.bench.peers import COMPILE, CUBLAS, OURS, load_contender, missing_peer
from cutegemm.bench.timer import Timing, without_drift

CASE = Case(256, 256, 256)


def taking(seconds, compute=torch.matmul):
    def way(operands):
        return compute(operands.a, operands.b)

    way.seconds = seconds
    return way


def refuse(a, b):
    raise NotImplementedError("no such kernel\nand much more")


@pytest.fixture
def races(monkeypatch):
    """Run `measure` on the CPU. Each race is recorded as (rounds, the entrants' times)."""
    held = []

    def race(contenders, rounds):
        seconds = {name: calls[0].func.seconds for name, calls in contenders.items()}
        held.append((rounds, sorted(seconds.values())))
        return {name: Timing(time, 0.0) for name, time in seconds.items()}

    monkeypatch.setattr(measuring, "DEVICE", "cpu")
    monkeypatch.setattr(measuring, "cold_copies", lambda size: 2)
    monkeypatch.setattr(measuring, "time_on_device", race)
    monkeypatch.setattr(measuring, "time_on_host", lambda call, *_: Timing(call.func.seconds, 0))
    monkeypatch.setattr(measuring, "_requested_bytes", lambda which: 0)
    monkeypatch.setattr(measuring, "release_dead_graphs", lambda: None)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return held


def test_a_peer_gets_its_fastest_correct_way(races):
    many = {str(seconds): taking(seconds) for seconds in (5, 3, 2, 4)}
    many |= {"wrong": taking(1, torch.add), "refuses": taking(1, refuse)}
    row = measure(CASE, {"one": lambda case: {"only": taking(9)}, "many": lambda case: many})
    best = row.outcomes["many"]
    assert (best.way, best.seconds, best.host_seconds, best.failure) == ("2", 2, 2, None)
    assert row.seconds("one") == 9
    assert races == [(3, [2, 3, 4, 5]), (15, [2, 3, 9])]


def test_a_contender_with_no_correct_way_gets_no_time(races):
    contenders = {
        "wrong": lambda case: {"add": taking(1, torch.add)},
        "refuses": lambda case: {"no": taking(1, refuse)},
        "absent": lambda case: {},
    }
    row = measure(CASE, contenders)
    assert row.outcomes["wrong"].failure.startswith("wrong result: relative error")
    assert row.outcomes["refuses"].failure == "NotImplementedError: no such kernel"
    assert "absent" not in row.outcomes
    assert row.seconds(*contenders) is None


def test_no_rounds_only_checks(races):
    row = measure(CASE, {"many": lambda case: {str(i): taking(i) for i in (1, 2, 3)}}, rounds=0)
    assert row.outcomes["many"].error > 0
    assert row.seconds("many") is None
    assert not any(entrants for _, entrants in races)


@pytest.mark.gpu
def test_an_unwritten_output_does_not_pass_on_the_last_contenders_result():
    lazy = {"empty": lambda o: o.a.new_empty(CASE.m, CASE.n)}
    row = measure(CASE, {CUBLAS: load_contender(CUBLAS), "lazy": lambda case: lazy}, rounds=0)
    assert row.outcomes[CUBLAS].failure is None
    assert "not all written" in row.outcomes["lazy"].failure


@pytest.mark.gpu
def test_memory_beyond_the_output_is_counted():
    case = Case(256, 512, 128)
    copying = {"clone": lambda o: o.a.clone() @ o.b}
    row = measure(case, {CUBLAS: load_contender(CUBLAS), "copying": lambda case: copying}, 0)
    assert row.outcomes["copying"].extra_bytes - row.outcomes[CUBLAS].extra_bytes == 256 * 128 * 2


@pytest.mark.hopper
@pytest.mark.parametrize("name", [OURS, CUBLAS, COMPILE, "triton", "quack"])
def test_each_contender_is_checked_and_timed(name):
    if reason := missing_peer(name):
        pytest.skip(reason)
    case = Case(512, 1024, 768, bias=True, activation="gelu_tanh")
    first_way = dict(list(load_contender(name)(case).items())[:1])
    outcome = measure(case, {name: lambda case: first_way}, rounds=2).outcomes[name]
    assert outcome.failure is None
    assert min(outcome.seconds, outcome.host_seconds, outcome.error) > 0


def test_close_contenders_are_told_apart_while_the_clock_swings():
    rounds = [[100 * pace, 102 * pace, 104 * pace] for pace in (0.8, 0.9, 1.0, 1.1, 1.2)]
    rounds[1][0] *= 1.2  # the clock falls within a round, and the first's own median is 108
    assert without_drift(rounds) == pytest.approx([100, 102, 104])
