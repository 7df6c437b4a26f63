"""What the site's layout page asks of the calculator. It runs in a browser, and returns JSON."""

import json
from functools import lru_cache

from cutegemm.lab.calculator.expression import evaluate
from cutegemm.lab.calculator.picture import Picture, Rows, TooManyCells
from cutegemm.lab.draw.svg import fill
from cutegemm.lab.threads import WARP, ThreadMap

WINDOW = (128, 128)  # of a grid that is too large to draw whole
_LISTED = 16  # of one element's holders


def draw(expression: str) -> str:
    """The facts and each cell's text and colour, or else the reason why there are none."""
    try:
        picture, cells = _picture(expression)
    except ValueError as error:
        return json.dumps({"error": str(error)})
    rows = [[(cell.text, fill(cell.colour)) for cell in row] for row in cells]
    return json.dumps({"facts": picture.facts(), "rows": rows})


def point(expression: str, row: int, column: int) -> str:
    """Describe one cell, and list those drawn that have the same thread, or the same offset."""
    picture, cells = _picture(expression)
    value = picture.answer.value
    if isinstance(value, ThreadMap):
        owners = value.owners(row, column)
        names = [f"T{t} V{v} (warp {t // WARP}, lane {t % WARP})" for t, v in owners[:_LISTED]]
        rest = f" and {len(owners) - _LISTED:,} more" if len(owners) > _LISTED else ""
        text = f"({row},{column}) is held by {', '.join(names) or 'no thread'}{rest}"
        held = set(value.held_by(owners[0][0])) if owners else set()
        related = [(y, x) for y, x in held if y < len(cells) and x < len(cells[0])]
    else:
        offset = cells[row][column].text
        text = f"({row},{column}) is index {row + picture.whole[0] * column}, at offset {offset}"
        related = [
            (y, x) for y, line in enumerate(cells) for x, c in enumerate(line) if c.text == offset
        ]
    return json.dumps({"text": text, "related": related})


@lru_cache(maxsize=1)
def _picture(expression: str) -> tuple[Picture, Rows]:
    picture = Picture(evaluate(expression))
    try:
        return picture, picture.cells()
    except TooManyCells:
        corner = Picture(picture.answer, WINDOW)
        return corner, corner.cells()
