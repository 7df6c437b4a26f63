"""The commands at the limits of their sizes, and of their terminal."""

import io
import sys
from pathlib import Path

import pytest

from cutegemm.cli import main

DATA = Path(__file__).parents[2] / "docs" / "data"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["explain", "16", "4096", "4096"], "16x4096x4096"),
        (["bench", "--show", str(DATA / "bench-h100.json")], "4096x4096x4096"),
        (["bench", "models", "--show", str(DATA / "models-h200.json.xz")], "eager's curve"),
    ],
)
def test_an_ascii_terminal(command, expected, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    assert main(command) == 0
    assert expected in terminal.buffer.getvalue().decode("ascii")


@pytest.mark.parametrize(
    "arguments",
    [
        [10**30, 8, 8],
        [2**31, 8, 8],
        [2**30, 2**30, 2**30],
        [8, 8, 8, "--groups", 10**30],
        [8, 8, 8, "--groups", 2**31],
    ],
    ids=str,
)
def test_a_size_past_the_limit_gets_a_message(arguments, capsys):
    assert main(["explain", *map(str, arguments)]) == 2
    assert "cutegemm explain: " in capsys.readouterr().err
