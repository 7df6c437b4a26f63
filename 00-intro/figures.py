"""Note 00's figures, from the layouts that cutedsl_intro.py prints."""

import math
from typing import Any

from cutedsl_intro import examples
from cutlass import cute

from cutegemm.lab import draw
from cutegemm.lab.capture import capture
from cutegemm.lab.draw.svg import INK, MUTED, RULE, fill, text
from cutegemm.lab.layout import Layout

# An H100 SXM's rated figures: dense bf16 TFLOP/s, and TB/s of HBM3.
PEAK, BANDWIDTH = 989, 3.35


def shown_layouts() -> dict[str, Any]:
    shown: dict[str, Any] = {}
    examples(shown.__setitem__)
    return {name: value for name, value in shown.items() if isinstance(value, cute.Layout)}


def roofline() -> draw.Panel:
    left, width, height = 44, 600, 220

    def point(intensity: float, speed: float) -> tuple[int, int]:
        """Both axes are logarithmic: 1/2 to 4096 FLOP a byte, and 1 to 2000 TFLOP/s."""
        x = left + width * math.log(2 * intensity, 8192)
        return round(x), round(height * (1 - math.log(speed, 2000)))

    def roof(intensity: float) -> tuple[int, int]:
        return point(intensity, min(PEAK, BANDWIDTH * intensity))

    line = " ".join("{} {}".format(*roof(at)) for at in (0.5, PEAK / BANDWIDTH, 4096))
    body = f'<path d="M{line}V{height}H{left}z" fill="{fill(None)}"/>'
    body += f'<path d="M{left} 0V{height}h{width}" fill="none" stroke="{RULE}"/>'
    body += f'<path d="M{line}" fill="none" stroke="{INK}" stroke-width="2"/>'
    for tick in (1, 4, 16, 64, 256, 1024):
        body += text(point(tick, 1)[0], height + 14, str(tick), 10, "middle", MUTED)
    for tick in (1, 10, 100, 1000):
        body += text(left - 6, point(1, tick)[1] + 4, str(tick), 10, "end", MUTED)
    body += text(left + width, height + 30, "FLOP per byte", anchor="end", colour=MUTED)
    intensities = {
        "matrix × vector": 1,
        "32×32 tiles, no cache": 32 / 2,
        "128×128 tiles, no cache": 128 / 2,
        "4096³, read once": 4096 / 3,
    }
    for name, intensity in intensities.items():
        x, y = roof(intensity)
        body += f'<circle cx="{x}" cy="{y}" r="5" fill="{fill(1)}" stroke="{INK}"/>'
        body += text(x + 8, y + 18, name, anchor="middle" if intensity > 1000 else "start")
    panel = draw.Panel(left + width, height + 34, body)
    return draw.captioned(panel, "The most TFLOP/s that an H100 allows", "from its rated figures")


def figures() -> dict[str, draw.Panel]:
    shown = capture(shown_layouts)
    matrix, split, zipped = shown["row-major"], shown["logical divide"], shown["zipped divide"]

    def by_column(layout: Layout) -> dict[int, int]:
        return {int(layout(index)): index // layout.extents[0] for index in range(layout.size)}

    picked = by_column(shown["composition"])
    part = shown["partitioned"]
    owners = {int(part(t, v)): (t, v) for t in range(8) for v in range(4)}
    tv_cells = [
        [
            draw.Cell(f"T{t}\nV{v}", t, t == 5)
            for t, v in (owners[int(matrix(row, column))] for column in range(8))
        ]
        for row in range(4)
    ]
    return {
        "roofline": roofline(),
        "three-layouts": draw.beside(
            *(
                draw.layout_grid(shown[name], title=name, colour=lambda offset: offset // 8)
                for name in ("row-major", "column-major", "blocked product")
            )
        ),
        "composition": draw.beside(
            draw.layout_grid(matrix, title="matrix", colour=picked.get),
            draw.layout_grid(shown["composition"], title="composed", colour=picked.get),
        ),
        "divide": draw.beside(
            draw.layout_grid(Layout(split.size, 1), title="a vector", colour=by_column(split).get),
            draw.layout_grid(split, title="divided by 4:2", colour=by_column(split).get),
        ),
        "tiles": draw.beside(
            draw.layout_grid(matrix, title="matrix", colour=by_column(zipped).get),
            draw.layout_grid(zipped, title="divided by (2,4)", colour=by_column(zipped).get),
        ),
        "thread-value": draw.beside(
            draw.grid(tv_cells, title="who holds what", caption=["in the 4×8 matrix"]),
            draw.layout_grid(
                part, title="offset at (thread, value)", colour=lambda offset: owners[offset][0]
            ),
        ),
    }
