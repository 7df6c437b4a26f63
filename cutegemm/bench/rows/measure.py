"""Check and time the contenders on one case of rows or of the loss, and measure their memory."""

import dataclasses
import itertools
import time

import torch
from torch import Tensor

from cutegemm.bench.contest import Call, check, failed, with_times
from cutegemm.bench.results import Outcome
from cutegemm.bench.rows.contenders import IN_TORCH, LIGER, bind, list_ways
from cutegemm.bench.rows.results import Row
from cutegemm.bench.rows.suites import Case, Operands, make_operands
from cutegemm.bench.timer import Timing, cold_copies, summarise_rounds

EXACT_TOKENS = 1024  # whose logits the reference holds at once


def measure(case: Case, rounds: int, device: str = "cuda") -> Row:
    """With rounds=0, only check."""
    generator, ways = torch.Generator(device).manual_seed(0), list_ways(case)
    first = make_operands(case, device, generator)
    if not case.timed:
        return Row(
            case, {name: _with_memory(Outcome(name), way(first)) for name, way in ways.items()}
        )
    exact = _exact(case, first)
    outcomes = {name: check(name, way(first), exact, Tensor.double) for name, way in ways.items()}
    del exact
    if not rounds:
        return Row(case, outcomes)
    outcomes = {name: _with_memory(outcomes[name], way(first)) for name, way in ways.items()}
    count = cold_copies(sum(x.nbytes for x in (*first.trained.values(), *first.grads)))
    copies = [first, *(make_operands(case, device, generator) for _ in range(count - 1))]
    if (liger := ways.pop(LIGER, None)) and not outcomes[LIGER].failure:
        timing = _time_without_graph(liger(first), rounds)
        outcomes[LIGER] = dataclasses.replace(outcomes[LIGER], **dataclasses.asdict(timing))
    return Row(case, with_times(outcomes, ways, copies, rounds))


def _exact(case: Case, operands: Operands) -> list[Tensor]:
    function = IN_TORCH[case.operator]
    wide = {name: x.double() for name, x in operands.trained.items()}
    if not case.vocabulary:
        fixed = {name: x.double() for name, x in operands.fixed.items()}
        return [*bind(function, Operands(wide, fixed, [x.double() for x in operands.grads]))()]
    x, weight = (each.requires_grad_() for each in wide.values())
    loss = x.new_zeros(())
    for top in range(0, case.rows, EXACT_TOKENS):
        target = operands.fixed["target"][top : top + EXACT_TOKENS]
        share = function(x[top : top + EXACT_TOKENS], weight, target) * (len(target) / case.rows)
        share.backward()
        loss += share.detach()
    assert x.grad is not None and weight.grad is not None
    return [loss, x.grad, weight.grad]


def _with_memory(outcome: Outcome, call: Call) -> Outcome:
    """Add the peak of a warm call, beyond its operands. Its results and gradients are counted."""
    if outcome.failure:
        return outcome
    try:
        call()
    except Exception as error:  # such as a peer's running out of memory
        return failed(outcome.way, error)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return dataclasses.replace(outcome, extra_bytes=torch.cuda.max_memory_allocated() - before)


def _time_without_graph(call: Call, rounds: int) -> Timing:
    """Liger's loss reads values back to the host, so no CUDA graph can capture it."""
    marks = []
    for _ in range(rounds + 1):
        call()
        torch.cuda.synchronize()
        marks.append(time.perf_counter())
    return summarise_rounds([end - start for start, end in itertools.pairwise(marks)])
