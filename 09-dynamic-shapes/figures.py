"""Note 09's figures, drawn from the port's own shares, the cost model and the stored sweep."""

from cutegemm import lab  # noqa: F401  # isort: skip (first, because it explains a missing DSL)

from collections.abc import Callable, Sequence
from math import prod, sqrt

import results
from cost_model import LARGEST, choose
from cutedsl_dynamic_shapes import RUN, share
from results import Row

from cutegemm.lab import draw
from cutegemm.lab.draw.svg import INK, MUTED, text, text_width

CURVES: dict[str, tuple[str, Callable[[Row], float]]] = {
    "cuBLAS": (INK, lambda row: row.cublas),
    f"{LARGEST} always": ("#e8862e", lambda row: row.plans[LARGEST]),
    "the model's choice of 12 kernels": ("#2f81f7", lambda row: row.plans[choose(row.shape)]),
}
LEFT, WIDTH = 40, 720


def waves(split: int) -> draw.Panel:
    """Five tiles of eight steps on a GPU of four SMs. A reduction is drawn as half a step."""
    sms, tiles, steps, reduction = 4, 5, 8, 0.5 * (split > 1)
    lanes: dict[str, list[draw.Span]] = {f"SM {sm}": [] for sm in range(sms)}
    for tile in range(tiles):
        wave, cluster = divmod(tile, sms // split)
        for rank in range(split):
            first, count = share(steps, rank, split)
            start, lane = wave * (count + reduction), lanes[f"SM {cluster * split + rank}"]
            label = f"tile {tile}, steps {first}-{first + count - 1}"
            lane.append(draw.Span(start, start + count, label, tile))
            if reduction:
                lane.append(draw.Span(start + count, start + count + reduction, "+"))
    end = max(span.end for lane in lanes.values() for span in lane)
    return draw.timeline(lanes, title=f"--split {split}: done after {end:g} steps", end=16)


def cluster() -> draw.Panel:
    """A tile of 64 × 256 with a split of 3: who sums which steps, and who finishes which rows."""
    split, steps, threads, across = 3, 10, 128, 256 // RUN[1]
    owners = [rank for rank in range(split) for _ in range(share(steps, rank, split)[1])]
    rows = []
    for row in range(8):
        rank, thread = divmod(row * across % (split * threads), threads)
        rows.append([draw.Cell(f"block {rank}, threads {thread}-{thread + across - 1}", rank)])
    return draw.beside(
        draw.grid(
            [[draw.Cell(f"block {rank}", rank) for rank in owners]],
            title="The main loop divides the steps",
            caption=["each block sums its steps for the whole tile"],
            row_labels=(),
            merge=True,
            cell_size=(36, 40),
        ),
        draw.grid(
            rows,
            title="The epilogue divides the rows",
            caption=["each row is read from all three blocks"],
            column_labels=(),
            cell_size=(260, 18),
        ),
    )


def plot(
    rows: list[Row], value: Callable[[Row, float], float], ticks: Sequence[float], height: int
) -> draw.Panel:
    """Each curve's `value` of its times. M's axis is a square root, to leave room for few rows."""

    def x(m: int) -> int:
        return LEFT + round(WIDTH * sqrt(m / rows[-1].shape[0]))

    def y(level: float) -> int:
        return 8 + round(height * (1 - level / ticks[-1]))

    body = ""
    for tick in ticks:
        body += f'<path d="M{LEFT} {y(tick)}h{WIDTH}" stroke="#d1d9e0"/>'
        body += text(LEFT - 6, y(tick) + 4, f"{tick:g}", anchor="end", colour=MUTED)
    for m in (1, 16, 64, 128, 256, 512, 1024, 2048, 4096):
        body += f'<path d="M{x(m)} 8v{height + 4}" stroke="#d1d9e0"/>'
        body += text(x(m), height + 25, str(m), anchor="middle", colour=MUTED)
    body += text(LEFT - 6, height + 25, "M", anchor="end", colour=MUTED)
    for colour, time in CURVES.values():
        points = [f"{x(row.shape[0])} {y(value(row, time(row)))}" for row in rows]
        body += f'<g fill="none" stroke="{colour}" stroke-linecap="round">'
        body += f'<path d="M{"L".join(points)}" stroke-width="1.5"/>'
        body += f'<path d="M{"h0M".join(points)}h0" stroke-width="5"/></g>\n'
    return draw.Panel(LEFT + WIDTH + 16, height + 28, body)


def speed() -> draw.Panel:
    sweep = results.read()
    legend, x = "", LEFT
    for name, (colour, _) in CURVES.items():
        legend += f'<path d="M{x} 8h18" stroke="{colour}" stroke-width="3"/>' + text(
            x + 24, 12, name
        )
        x += text_width(name, 11) + 48
    rates = plot(sweep.over_m, lambda row, us: 2e-6 * prod(row.shape) / us, range(0, 801, 200), 240)
    ratios = plot(sweep.over_m, lambda row, us: row.cublas / us, (0, 0.4, 0.8, 1.2), 130)
    setting = "N = {}, K = {}, bf16. ".format(*results.WEIGHT) + sweep.machine
    return draw.above(
        draw.captioned(rates, "TFLOP/s against M", setting),
        draw.captioned(ratios, "The same, as a multiple of cuBLAS's speed"),
        draw.Panel(x, 14, legend),
        gap=10,
    )


def figures() -> dict[str, draw.Panel]:
    return {"speed": speed(), "waves": draw.above(waves(1), waves(2), gap=6), "cluster": cluster()}
