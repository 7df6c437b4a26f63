"""Ratios, tables and plots. The times here are round numbers, chosen for the arithmetic."""

import math

import pytest
from rich.console import Console

from cutegemm.bench import tables
from cutegemm.bench.case import Case
from cutegemm.bench.plot import draw
from cutegemm.bench.results import Outcome, Rates, Results, Row
from cutegemm.bench.summary import BEST_TORCH, error_ratio, rivals, speedup, summarise

RATES = Rates(flops=1e6, bytes=1e3)


def row(m, **seconds):
    outcomes = {
        name: Outcome("way", None, time, 0, time, 0.0, time) if time else Outcome("way", "[broke]")
        for name, time in seconds.items()
    }
    return Row(Case(m, 8, 8), outcomes)


ROWS = [
    row(1, cutegemm=1, cublas=8, compile=2, quack=None),
    row(2, cutegemm=2, cublas=1, compile=4),
    row(3, cutegemm=None, cublas=1),
]


def printed(reports):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(*reports)
    return [" ".join(line.split()) for line in capture.get().splitlines()]


def test_the_floor_is_the_longer_of_arithmetic_and_traffic():
    assert RATES.floor(Case(10, 10, 10)) == 600 / 1e3
    assert RATES.floor(Case(6000, 6000, 6000)) == 2 * 6000**3 / 1e6
    assert RATES.floor(Case(10, 10, 10, bias=True, residual=True)) == 820 / 1e3


def test_a_summary_covers_the_rows_where_both_have_a_time():
    summary = summarise(ROWS, "cublas")
    assert summary.geometric_mean == pytest.approx(2)
    assert (summary.count, summary.worst, summary.worst_case.m) == (2, 0.5, 2)
    assert summarise(ROWS, "quack") is None


def test_best_torch_is_the_faster_of_eager_and_compiled():
    assert rivals(ROWS) == ["cublas", BEST_TORCH, "quack"]
    assert [speedup(each, BEST_TORCH) for each in ROWS] == [2, 0.5, None]
    assert rivals([row(1, cutegemm=1, compile=2)]) == ["compile"]


def test_our_error_is_a_multiple_of_cublas():
    assert [error_ratio(each) for each in ROWS] == [1 / 8, 2, None]
    assert error_ratio(row(1, cutegemm=1, quack=1)) is None


def test_a_table_shows_ratios_and_failures():
    lines = printed(tables.suite_report("mine", ROWS, RATES))
    assert "2×8×8 192000.0 2000000.0 0.0% 0 1000000.0 0.500x 1000000.0 0.500x - - 2.00" in lines
    assert any(line.startswith("3×8×8 224000.0 failed") for line in lines)
    assert "cutegemm failed on 3×8×8: [broke]" in " ".join(lines)


def test_an_untimed_table_shows_errors():
    assert "1×8×8 1.00e+00 8.00e+00 2.00e+00 failed" in printed(tables.suite_report("", ROWS, None))


def test_the_summary_says_how_many_shapes_it_covers():
    lines = printed(tables.closing_report(Results({}, RATES, {"mine": ROWS, "empty": []})))
    assert "mine cuBLAS 2 of 3 2.000x 0.500x 2×8×8 2.00" in lines
    assert "cuBLAS 1000000.0 8.00e+00 0 -" in lines


def test_eight_bits_double_the_floors_arithmetic_rate():
    assert RATES.floor(Case(9000, 9000, 9000, "int8", scales="row")) == 9000**3 / 1e6


def test_each_kind_of_case_is_summarised_apart():
    def of(case, theirs):
        return Row(case, row(1, cutegemm=1, cublas=theirs).outcomes)

    rows = [
        of(Case(8, 8, 8), 2),
        of(Case(8, 8, 8, "e4m3", scales="block"), 3),
        of(Case(8, 8, 8, activation="silu", gated=True), 4),
        of(Case(9, 8, 8, activation="silu", gated=True), 16),
    ]
    lines = printed(tables.closing_report(Results({}, RATES, {"mine": rows})))
    assert "mine cuBLAS 1 of 1 2.000x 2.000x 8×8×8 0.50" in lines
    assert "mine: block scales torch 1 of 1 3.000x 3.000x 8×8×8 e4m3 block 0.33" in lines
    assert "mine: gated cuBLAS 2 of 2 8.000x 4.000x 8×8×8 gated silu 0.25" in lines


def test_quantize_is_set_against_a_copy():
    quantising = Row(Case(10, 1, 32, "int8", quantize="row"), row(1, cutegemm=2).outcomes)
    lines = printed(tables.suite_report("", [quantising], RATES))
    assert "10×32 to int8 by row 1000000.0 2000000.0 0.0% 50.0% -" in lines


def test_the_plot_draws_the_ratios():
    long = [row(m, cutegemm=1, cublas=m) for m in range(1, 31)]
    short_panel, long_panel = draw(Results({}, RATES, {"short": ROWS, "long": long})).axes
    *ratios, failed = short_panel.lines[0].get_xdata()
    assert ratios == [8, 0.5]
    assert math.isnan(failed)
    assert long_panel.lines[0].get_xydata().tolist() == [[128 * m, m] for m in range(1, 31)]


def test_a_plot_needs_a_ratio():
    with pytest.raises(ValueError, match="nothing to plot"):
        draw(Results({}, RATES, {"alone": [row(1, cutegemm=1)]}))
