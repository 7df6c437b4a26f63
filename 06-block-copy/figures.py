"""Note 06's figures, from the copies and the shared layouts of cutedsl_block_copy.py."""

import functools
from typing import Any

from cutedsl_block_copy import make_copies, make_layouts

from cutegemm.lab import draw
from cutegemm.lab.capture import capture
from cutegemm.lab.layout import Layout
from cutegemm.lab.threads import WARP, Copy

STEPS = 6
LATENCY, MULTIPLY = 3, 2  # in the timeline's units: a sketch, not a measurement


@functools.cache
def objects(swizzle: int = 3, stages: int = 2) -> dict[str, Any]:
    return capture(lambda: make_copies() | make_layouts(swizzle, stages))


def ldmatrix(copy: Copy) -> draw.Panel:
    """Warp 0's 16×16 of A: the lane that names each row, and the lane that receives each pair."""

    def named(row: int, column: int) -> draw.Cell:
        lane = min(thread for thread, _ in copy.src.owners(row, column))
        return draw.Cell(f"T{lane}", lane // 8)

    def received(row: int, column: int) -> draw.Cell:
        lane, value = next(owner for owner in copy.dst.owners(row, column) if owner[0] < WARP)
        return draw.Cell(f"T{lane}", value // 2, lane == 5)

    return draw.beside(
        *(
            draw.grid(
                [[cell(row, column) for column in range(16)] for row in range(16)],
                title=title,
                caption=[caption],
                merge=True,
                cell_size=(19, 16),
            )
            for cell, title, caption in (
                (named, "Who gives the address", "a colour is one 8×8 matrix"),
                (received, "Who gets the data", "a colour is one register of each thread"),
            )
        )
    )


def banks(swizzle: int) -> draw.Panel:
    made = objects(swizzle)
    title = f"--swizzle {swizzle}"
    return draw.bank_map(made["ring"], element_bytes=2, access=made["s2r_a"].src, title=title)


def buffers(ring: Layout, staging: Layout) -> draw.Panel:
    """What each part of the one allocation holds, in the loop and after it."""
    rows, columns, stages = ring.extents
    kib = 2 * rows * columns // 1024
    during = [
        draw.Cell(f"{operand}, steps {stage}, {stage + stages}, ...", stage)
        for operand in "AB"
        for stage in range(stages)
    ]
    used = staging.size // (rows * columns)
    after = [draw.Cell("C, then the output", 2)] * used + [draw.Cell()] * (len(during) - used)
    return draw.grid(
        [during, after],
        title=f"Shared memory with --stages {stages}",
        row_labels=["in the loop", "after it"],
        column_labels=[f"{kib * i} to {kib * (i + 1)} KiB" for i in range(len(during))],
        merge=True,
        cell_size=(150, 28),
    )


def pipeline(ring: Layout) -> draw.Panel:
    """The kernel's loop, played with a fixed time for a fetch and for a step's multiplies."""
    stages = ring.extents[2]
    lanes: dict[str, list[draw.Span]] = {f"buffer {stage}": [] for stage in range(stages)}
    landed = {}
    multiplies = []
    now = 0
    for step in range(1 - stages, STEPS):
        if (ahead := step + stages - 1) < STEPS:
            landed[ahead] = now + LATENCY
            fetch = draw.Span(now, landed[ahead], f"fetch {ahead}", ahead)
            lanes[f"buffer {ahead % stages}"].append(fetch)
        if step >= 0:
            start = max(now, landed[step])
            now = start + MULTIPLY
            multiplies.append(draw.Span(start, now, f"mma {step}", step))
    return draw.timeline(
        {**lanes, "tensor cores": multiplies},
        title=f"--stages {stages}",
        end=STEPS * (LATENCY + MULTIPLY),
    )


def figures() -> dict[str, draw.Panel]:
    made = objects()
    matrix = Layout.row_major(4096, 4096)
    return {
        "fetch": draw.footprint(
            made["g2s"].src, matrix, element_bytes=2, title="Warp 0's first cp.async"
        ),
        "ldmatrix": ldmatrix(made["s2r_a"]),
        "banks": draw.beside(banks(0), banks(3), gap=48),
        "buffers": buffers(made["ring"], made["staging"]),
        "pipeline": draw.above(*(pipeline(objects(stages=n)["ring"]) for n in (1, 2, 3))),
    }
