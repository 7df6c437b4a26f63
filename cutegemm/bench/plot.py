"""Results as a picture: a panel for each summary, with our speed as a multiple of each peer's."""

import io
import math
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cutegemm.bench.results import Results, Row
from cutegemm.bench.summary import by_kind, rivals, speedup, summarise
from cutegemm.bench.tables import title

MAX_LABELLED_ROWS = 24  # a longer suite is drawn against its FLOPs
_MARKERS = "osD^v"
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9")  # Okabe and Ito's


def draw(results: Results) -> Figure:
    suites = {
        name: rows
        for name, rows in by_kind(results.suites).items()
        if any(summarise(rows, peer) for peer in rivals(rows))
    }
    if not suites:
        raise ValueError("there is nothing to plot: no shape has both our time and a peer's")
    peers = rivals([row for rows in suites.values() for row in rows])
    heights = [
        0.9 + 0.2 * len(rows) if len(rows) <= MAX_LABELLED_ROWS else 3.0 for rows in suites.values()
    ]
    figure = Figure(figsize=(9, sum(heights) + 0.6), layout="constrained")
    panels = figure.subplots(len(suites), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, rows) in zip(panels, suites.items(), strict=True):
        _draw_suite(axes, rows, peers)
        axes.set_title(name, loc="left", fontweight="bold")
    gpu = results.environment.get("gpu", "an unnamed GPU")
    figure.suptitle(f"cutegemm's speed as a multiple of each peer's, on {gpu}")
    return figure


def render(results: Results, image_format: str) -> bytes:
    """The picture as "svg", "png" or "pdf"."""
    image = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "font.size": 9}):
        draw(results).savefig(image, format=image_format, dpi=130)
    return image.getvalue()


def _draw_suite(axes: Axes, rows: Sequence[Row], peers: Sequence[str]) -> None:
    labelled = len(rows) <= MAX_LABELLED_ROWS
    for peer in rivals(rows):
        if (summary := summarise(rows, peer)) is None:
            continue
        ratios = [speedup(row, peer) or math.nan for row in rows]
        style = peers.index(peer) % len(_MARKERS) if peer in peers else 0
        axes.plot(
            *((ratios, range(len(rows))) if labelled else ([r.case.flops for r in rows], ratios)),
            _MARKERS[style],
            color=_COLOURS[style],
            markersize=5 if labelled else 3,
            label=f"{title(peer, rows)}: mean {summary.geometric_mean:.2f}x",
        )
    if labelled:
        axes.set_yticks(range(len(rows)), [str(row.case) for row in rows])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.axvline(1, color="black", linewidth=0.8)
    else:
        axes.set(xscale="log", xlabel="FLOPs")
        axes.axhline(1, color="black", linewidth=0.8)
    (axes.xaxis if labelled else axes.yaxis).set_major_formatter("{x:g}x")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
