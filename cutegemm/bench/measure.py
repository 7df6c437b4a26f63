"""Check and time the contenders on one case."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from cutegemm.bench.case import Case
from cutegemm.bench.operands import Operands, make_operands
from cutegemm.bench.peers import OURS, ours
from cutegemm.bench.reference import QuantizeReference, Reference, WrongResult, check_integer_sums
from cutegemm.bench.results import Outcome, Row
from cutegemm.bench.timer import GRAPH_SECONDS, Timing, cold_copies, time_on_device, time_on_host
from cutegemm.bench.ways import Contender, Way, bind

DEVICE = "cuda"
ROUNDS = 15
HEAT_ROUNDS = 3  # to choose a contender's finalists among its ways
FINALISTS = 2
HOST_ROUNDS = 5


def measure(case: Case, contenders: Mapping[str, Contender], rounds: int = ROUNDS) -> Row:
    """Each contender's fastest correct way on the current GPU. With rounds=0, only check."""
    release_dead_graphs()
    generator = torch.Generator(DEVICE).manual_seed(0)
    count = cold_copies(case.input_bytes) if rounds else 1
    copies = [make_operands(case, DEVICE, generator) for _ in range(count)]
    reference = (QuantizeReference if case.quantize else Reference)(case, copies[0])

    outcomes: dict[str, Outcome] = {}
    finalists: dict[tuple[str, Outcome], Way] = {}
    for name, contender in contenders.items():
        tried = {
            _check(name, label, way, case, copies[0], reference): way
            for label, way in contender(case).items()
        }
        correct = {outcome: way for outcome, way in tried.items() if outcome.failure is None}
        if tried:
            outcomes[name] = next(iter(correct or tried))
        if rounds:
            finalists |= {(name, outcome): correct[outcome] for outcome in _heat(correct, copies)}

    timings = _time(list(finalists.values()), copies, rounds)
    ranking = sorted(zip(finalists, timings, strict=True), key=lambda pair: pair[1].seconds)
    for (name, outcome), timing in ranking:
        if outcomes[name].seconds is None:
            host = _host_seconds(finalists[name, outcome], copies[0], timing.seconds)
            outcomes[name] = replace(
                outcome, seconds=timing.seconds, spread=timing.spread, host_seconds=host
            )
    return Row(case, outcomes)


def _check(
    contender: str,
    label: str,
    way: Way,
    case: Case,
    operands: Operands,
    reference: Reference | QuantizeReference,
) -> Outcome:
    try:
        # The first call compiles and sets up. The allocator hands its output's block to the
        # second call, so spoil it: a way that skips a tile must not pass on another's result.
        call = bind(way, operands)
        _spoil(call())
        torch.cuda.reset_peak_memory_stats()
        before = _requested_bytes("current")
        output = call()
        extra_bytes = max(_requested_bytes("peak") - before - case.output_bytes, 0)
        outcome = Outcome(label, error=reference.check(output), extra_bytes=extra_bytes)
        if contender == OURS and case.dtype == "int8" and not case.quantize:
            check_integer_sums(operands, ours.unscaled_sums(operands))
            return replace(outcome, exact=True)
        return outcome
    except WrongResult as wrong:
        return Outcome(label, failure=f"wrong result: {wrong}")
    except Exception as error:  # each library has its own exceptions for what it cannot do
        torch.cuda.synchronize()  # raises again if the fault has killed the CUDA context
        reason = str(error).strip().partition("\n")[0]
        return Outcome(label, failure=f"{type(error).__name__}: {reason}")


def _spoil(output: torch.Tensor | tuple[torch.Tensor, ...]) -> None:
    for tensor in output if isinstance(output, tuple) else (output,):
        tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).min)


def _requested_bytes(which: str) -> int:
    return torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"][which]


def _heat(ways: Mapping[Outcome, Way], copies: Sequence[Operands]) -> list[Outcome]:
    """The ways that are worth the full number of rounds."""
    if len(ways) <= FINALISTS:
        return list(ways)
    timings = dict(zip(ways, _time(list(ways.values()), copies, HEAT_ROUNDS), strict=True))
    return sorted(ways, key=lambda outcome: timings[outcome].seconds)[:FINALISTS]


def _time(ways: Sequence[Way], copies: Sequence[Operands], rounds: int) -> list[Timing]:
    calls = {
        str(index): [bind(way, operands) for operands in copies] for index, way in enumerate(ways)
    }
    release_dead_graphs()
    timings = time_on_device(calls, rounds)
    return [timings[key] for key in calls]


def _host_seconds(way: Way, operands: Operands, device_seconds: float) -> float:
    # Every call also runs on the GPU, so a long kernel gets few of them.
    calls = min(max(round(GRAPH_SECONDS / device_seconds), 3), 50)
    return time_on_host(bind(way, operands), HOST_ROUNDS, calls).seconds


def release_dead_graphs() -> None:
    """A graph's memory outlives it, and torch cannot reclaim any while it captures the next."""
    free, total = torch.cuda.mem_get_info()  # other processes may hold most of it
    if torch.cuda.memory_reserved() > min(total // 4, free):
        torch.cuda.empty_cache()
