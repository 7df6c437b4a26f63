"""Note 11's figures, drawn from the port's own walk through the groups."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

from cutedsl_grouped_gemm import CHUNK, NOTE, PART_M, TILE_N, Config, locate, walk

from cutegemm.lab import draw

DEFAULT = Config(pingpong=False, cluster=1, clip=True)
EXAMPLE = NOTE.cases[-1]
BARS = 760  # pixels


def places() -> draw.Panel:
    """Every tile of the example, with its place on the path."""
    tiles = {}
    for group in walk(EXAMPLE, DEFAULT):
        for place in range(group.first, group.stop):
            tiles[locate(place, 0, group, EXAMPLE.n, DEFAULT)] = place, group
    tops, columns = (sorted({corner[mode] for corner in tiles}) for mode in (0, 1))
    rows, labels = [], []
    for top in tops:
        _, group = tiles[top, 0]
        real = group.number < len(EXAMPLE.offs)
        colour, name = (group.number, f"group {group.number}") if real else (None, "zeros")
        numbers = [tiles[top, column][0] for column in columns]
        rows.append([draw.Cell(str(place), colour, marked=place == 19) for place in numbers])
        labels.append(f"{name}, rows {top:3}-{min(top + DEFAULT.tile_m, group.end) - 1:3}")
    return draw.grid(
        rows,
        title=f"The path, for offs = {list(EXAMPLE.offs)}",
        caption=[f"M = {EXAMPLE.m} and N = {EXAMPLE.n}"],
        row_labels=labels,
        column_labels=[f"{column * TILE_N}-" for column in columns],
        cell_size=(70, 26),
    )


def edges() -> draw.Panel:
    """What each of the example's first rows of tiles loads, and what it stores."""
    groups = [group for group in walk(EXAMPLE, DEFAULT) if group.end > group.start]
    lanes = {"A's rows": [draw.Span(g.start, g.end, f"B[{g.number}]", g.number) for g in groups]}
    corners = [
        (locate(place, 0, group, EXAMPLE.n, DEFAULT), place, group)
        for group in groups
        for place in range(group.first, group.stop)
    ]
    for (top, _), place, group in [tile for tile in corners if tile[0][1] == 0][:4]:
        spans = lanes[f"place {place}"] = []
        for first in range(top, top + DEFAULT.tile_m, PART_M):
            cut = min(max(group.end, first), first + PART_M)
            if cut > first:
                how = "TMA" if cut - first == CHUNK[0] else str(cut - first)
                spans.append(draw.Span(first, cut, how, group.number))
            if cut < first + PART_M:
                spans.append(draw.Span(cut, first + PART_M, "dropped"))
    end = max(span.end for span in spans)
    lanes["A's rows"] = [
        draw.Span(span.start, min(span.end, end), span.text, span.colour)
        for span in lanes["A's rows"]
        if span.start < end
    ]
    title = f"Each tile loads {DEFAULT.tile_m} rows, and stores its own group's"
    return draw.timeline(lanes, title=title, axis=f"row, 0 to {end - 1}", width=BARS)


def padding(case: lab.Case, shown: int = 8) -> draw.Panel:
    """The rows that the tensor cores multiply for a case's first groups, at each height."""
    lanes = {}
    for config in (Config(True, 1, True), DEFAULT, Config(False, 2, True)):
        spans = []
        for group in walk(case, config)[:shown]:
            first, stop = (
                place // -(-case.n // TILE_N) * config.height for place in (group.first, group.stop)
            )
            rows = group.end - group.start
            if rows:
                spans.append(draw.Span(first, first + rows, str(rows), group.number))
            if first + rows < stop:
                spans.append(draw.Span(first + rows, stop))
        lanes[f"height {config.height}"] = spans
    title = f"The first {shown} of {len(case.offs)} groups, with their padding in grey"
    return draw.timeline(lanes, title=title, axis="rows multiplied", width=BARS)


def figures() -> dict[str, draw.Panel]:
    return {"places": places(), "edges": edges(), "padding": padding(NOTE.cases[1])}
