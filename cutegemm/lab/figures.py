"""Redraw the notes' figures from their kernels: `python -m cutegemm.lab.figures [NOTE ...]`.

A note's `figures.py` defines `figures() -> dict[str, Panel]`, and the entry "x" is kept as
`figures/x.svg` beside it.
"""

import argparse
import multiprocessing
import runpy
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def illustrated_notes(root: Path) -> list[Path]:
    return sorted(script.parent for script in root.glob("[0-9][0-9]-*/figures.py"))


def render(note: Path) -> dict[Path, str]:
    """Each figure's file and text. Notes reuse module names, so each is drawn in a new process."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        return process.submit(_render_here, note.resolve()).result()


def outdated(drawn: dict[Path, str]) -> list[Path]:
    """The figures whose files are missing or differ."""
    return [
        path
        for path, svg in drawn.items()
        if not path.is_file() or path.read_text(encoding="utf-8") != svg
    ]


def _render_here(note: Path) -> dict[Path, str]:
    sys.path.insert(0, str(note))
    panels = runpy.run_path(str(note / "figures.py"))["figures"]()
    return {note / "figures" / f"{name}.svg": panel.svg() for name, panel in panels.items()}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m cutegemm.lab.figures", description="Redraw the notes' figures."
    )
    parser.add_argument("notes", nargs="*", type=Path, help="note folders (default: all)")
    parser.add_argument(
        "--check", action="store_true", help="write nothing; exit 1 if a figure is out of date"
    )
    arguments = parser.parse_args(argv)
    notes = arguments.notes or illustrated_notes(Path(__file__).parents[2])
    if not notes:
        parser.error("found no notes: name their folders, or run this from a checkout")
    for note in notes:
        if not (note / "figures.py").is_file():
            parser.error(f"{note} is not a note's folder: it has no figures.py")

    status = 0
    for note in notes:
        drawn = render(note)
        changed = outdated(drawn)
        for path in changed:
            if arguments.check:
                status = 1
            else:
                path.parent.mkdir(exist_ok=True)
                path.write_text(drawn[path], encoding="utf-8")
        verb = "out of date" if arguments.check else "redrawn"
        names = ", ".join(path.name for path in changed) or "none"
        print(f"{note.resolve().name}: {len(drawn)} figures; {verb}: {names}")
    return status


if __name__ == "__main__":
    sys.exit(main())
