"""Note 10's figures, drawn from the port's own layouts, torch's types and the stored errors."""

from cutegemm import lab  # noqa: F401  # isort: skip (first, because it explains a missing DSL)

import json
from math import log2, log10
from pathlib import Path

import torch
from cutedsl_fp8_scaling import BLOCK, make_mma, scale_layouts
from error_sweep import FORMAT
from recipes import TYPES

from cutegemm.lab import draw
from cutegemm.lab.capture import capture
from cutegemm.lab.draw.svg import INK, MUTED, text
from cutegemm.lab.layout import Layout
from cutegemm.lab.note import RECIPES, LabError

BLUE, ORANGE, GRID = "#2f81f7", "#e8862e", "#d1d9e0"


def numbers() -> draw.Panel:
    """Every positive number of each type, on an axis of powers of two."""

    def x(number: float) -> int:
        return 50 + round(24 * (log2(number) + 16))

    body = ""
    for power in range(-16, 17, 4):
        body += f'<path d="M{x(2.0**power)} 0v108" stroke="{GRID}"/>'
        label = str(2**power) if power >= 0 else f"1/{2**-power}"
        body += text(x(2.0**power), 122, label, anchor="middle", colour=MUTED)
    for index, (name, dtype) in enumerate(TYPES.items()):
        codes = torch.arange(1, 128, dtype=torch.uint8).view(dtype).float()
        ticks = sorted({x(number) for number in codes[codes.isfinite()].tolist()})
        y = 6 + 36 * index
        body += text(0, y + 16, name)
        body += f'<path d="{"".join(f"M{tick} {y}v24" for tick in ticks)}" stroke="{BLUE}"/>\n'
    return draw.captioned(draw.Panel(840, 126, body), "The positive numbers of three 8-bit types")


def recipe(name: str) -> draw.Panel:
    """Which scale each step of some rows takes, with M = 3, N = 256 and K = 384."""
    steps = 3
    found = capture(lambda: dict(zip("AB", scale_layouts(name, 3, 2 * BLOCK, steps), strict=True)))

    def offsets(operand: str, rows: list[int]) -> draw.Panel:
        layout: Layout = found[operand]
        table = [[int(layout(row, step)) for step in range(steps)] for row in rows]
        colours = sorted({offset for row in table for offset in row})
        return draw.grid(
            [[draw.Cell(str(offset), colours.index(offset)) for offset in row] for row in table],
            caption=[f"{operand}: {layout}"],
            row_labels=[f"row {row:3}".replace(" ", "\u00a0") for row in rows],
            column_labels=[f"step {step}" for step in range(steps)],
            cell_size=(56, 20),
        )

    both = draw.above(offsets("A", [0, 1, 2]), offsets("B", [0, 1, 127, 128, 255]), gap=12)
    return draw.captioned(both, name)


def pieces() -> draw.Panel:
    """One thread's accumulators in a cooperating consumer's two pieces, by their pair of scales."""
    thread = 5
    piece = capture(lambda: {"mma": make_mma(BLOCK)})["mma"].c
    mine = piece.held_by(thread)
    rows = sorted({row for row, _ in mine})

    def panel(across: int) -> draw.Panel:
        cells = [[draw.Cell()] * BLOCK for _ in range(16)]
        for row, column in mine:
            cells[row][column] = draw.Cell(colour=2 * across + rows.index(row), marked=True)
        return draw.grid(
            cells,
            title=f"Piece {across}: thread {thread}'s {len(mine)} values",
            caption=[f"row {r}: scale_a({r}) × scale_b(block {across})" for r in rows],
            column_labels=range(across * BLOCK, (across + 1) * BLOCK),
            merge=True,
            cell_size=(6, 11),
        )

    return draw.above(panel(0), panel(1), gap=12)


def timeline(title: str, consumers: int) -> draw.Panel:
    """The tensor cores serve whoever has asked first. A promotion's length is for illustration."""
    multiply, promote, end = 256, 128, 2304
    lanes: dict[str, list[draw.Span]] = {f"consumer {index}": [] for index in range(consumers)}
    ready, free, busy = dict.fromkeys(lanes, 0), 0, []
    while (start := max(free, min(ready.values()))) + multiply <= end:
        name = min(ready, key=ready.__getitem__)
        free, colour = start + multiply, 2 * list(lanes).index(name)
        ready[name] = free + promote
        busy.append(draw.Span(start, free, "", colour))
        lanes[name].append(draw.Span(start, free, "4 wgmmas", colour))
        if ready[name] <= end:
            lanes[name].append(draw.Span(free, ready[name], "add", 1))
    return draw.timeline({**lanes, "tensor cores": busy}, title=title, end=end, width=720)


def errors() -> draw.Panel:
    path = Path(__file__).with_name("errors.json")
    stored = json.loads(path.read_text(encoding="utf-8"))
    if stored["format"] != FORMAT:
        raise LabError(f"{path} has format {stored['format']}; this version reads {FORMAT}.")

    def x(k: int) -> int:
        return 50 + round(42 * log2(k / 128))

    def y(percent: float) -> int:
        return 8 + round(60 * (2 - log10(percent)))

    def plot(inputs: str) -> draw.Panel:
        rows = {int(k): row for k, row in stored["percent"][inputs].items()}
        body = ""
        for level in (0.01, 0.1, 1, 10, 100):
            body += f'<path d="M50 {y(level)}H{x(max(rows))}" stroke="{GRID}"/>'
            body += text(44, y(level) + 4, f"{level:g}%", anchor="end", colour=MUTED)
        for k in list(rows)[::2]:
            body += f'<path d="M{x(k)} 8v244" stroke="{GRID}"/>'
            body += text(x(k), 266, f"K={k}", anchor="middle", colour=MUTED)
        for ours, theirs, colour in (
            ("narrow", "cuBLAS, fast", ORANGE),
            ("promoted", "cuBLAS", BLUE),
        ):
            line = "L".join(f"{x(k)} {y(row[ours])}" for k, row in rows.items())
            body += f'<path d="M{line}" fill="none" stroke="{colour}" stroke-width="2"/>\n'
            for k, row in rows.items():
                body += (
                    f'<circle cx="{x(k)}" cy="{y(row[theirs])}" r="3" fill="none" stroke="{INK}"/>'
                )
            body += text(
                x(max(rows) // 2),
                y(rows[max(rows) // 2][ours]) - 9,
                ours,
                anchor="end",
                colour=colour,
            )
        return draw.captioned(draw.Panel(x(max(rows)) + 26, 270, body), f"{inputs.title()} inputs")

    return draw.captioned(
        draw.beside(plot("normal"), plot("positive"), gap=16),
        "",
        "Relative L2 error of the sums. Lines are this kernel, and rings cuBLAS in its two modes.",
        stored["machine"],
    )


def figures() -> dict[str, draw.Panel]:
    return {
        "numbers": numbers(),
        "recipes": draw.beside(*map(recipe, RECIPES)),
        "pieces": pieces(),
        "timelines": draw.above(
            timeline("--pingpong 1: one consumer is in its main loop at a time", 1),
            timeline("Cooperating consumers: one promotes while the other multiplies", 2),
            gap=6,
        ),
        "errors": errors(),
    }
