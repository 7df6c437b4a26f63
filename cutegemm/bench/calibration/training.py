"""The cases to which the cost model is fitted. None has the shape of a benchmark's."""

import dataclasses
import math

from cutegemm.bench.case import Case
from cutegemm.bench.suites import SUITES, random_cases


def training_cases(count: int, seed: int) -> list[Case]:
    """Random shapes; more that are middling or tall, where the choice is hardest; some with a
    model's round widths, or a small transformer's; and each slower epilogue and other form."""
    ragged = random_cases(2 * count, seed)
    round_ = [
        Case(
            c.m if i % 2 else 16 * math.ceil(c.m / 16),
            512 * math.ceil(c.n / 256),
            256 * math.ceil(c.k / 256),
        )
        for i, c in enumerate(ragged[count:])
    ]
    large = [case for case in round_ if case.m >= 512]
    epilogues = [
        variant
        for case in (dataclasses.replace(case, k=256 * math.ceil(case.k / 768)) for case in large)
        for variant in (
            dataclasses.replace(case, bias=True, activation="gelu_tanh"),
            dataclasses.replace(case, bias=True, residual=True),
            dataclasses.replace(case, n=case.n + 1),
        )
    ]
    odd_k = [
        dataclasses.replace(case, k=case.k + 1) for case in ragged[: count // 4] if case.m <= 64
    ]
    middling = [case for case in random_cases(4 * count, seed + 1) if 64 <= case.m <= 2048][:count]
    narrow = [
        dataclasses.replace(case, n=case.n // 4, bias=True, residual=i % 2 == 0)
        for i, case in enumerate(round_[: count // 2])
    ]
    forms = [
        variant
        for case in round_[: count // 8]
        for variant in (
            dataclasses.replace(case, dtype="e4m3", scales="row"),
            dataclasses.replace(case, dtype="e4m3", scales="block"),
            dataclasses.replace(case, activation="silu", gated=True),
            dataclasses.replace(case, m=4 * case.m, n=case.n // 4, groups=16),
        )
    ]
    tall = [case for case in random_cases(12 * count, seed + 2) if case.m >= 1024][: 2 * count]
    layers = [
        layer
        for case in middling[: count // 3]
        for m, width in [(16 * math.ceil(case.m / 8), 128 * (4 + case.k // 8 % 9))]
        for layer in (
            Case(m, 3 * width, width, bias=True),
            Case(m, width, width, bias=True, residual=True),
            Case(m, 4 * width, width, bias=True, activation="gelu"),
            Case(m, width, 4 * width, bias=True, residual=True),
        )
    ]
    cases = (*ragged[:count], *middling, *tall, *round_, *narrow, *epilogues, *layers, *odd_k)
    benchmarked = {(c.m, c.n, c.k) for suite in SUITES.values() for c in suite}
    return [c for c in dict.fromkeys((*cases, *forms)) if (c.m, c.n, c.k) not in benchmarked]
