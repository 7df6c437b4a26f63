"""Every committed figure is what the code draws today, is shown, and stays small."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

from cutegemm.lab import figures

ROOT = Path(__file__).parents[1]
FIGURE_BYTES = 64_000
NOTE_BYTES = 250_000

ONE_CELL = """
from cutegemm.lab import draw

def figures():
    return {{"cell": draw.grid([[draw.Cell("{text}")]])}}
"""


@pytest.mark.parametrize("note", figures.illustrated_notes(ROOT), ids=lambda note: note.name)
def test_figures_match_the_code(note):
    drawn = figures.render(note)
    assert not figures.outdated(drawn), "run `make figures`"
    assert set(note.resolve().glob("figures/*")) == set(drawn), "delete what is no longer drawn"
    readme = (note / "README.md").read_text(encoding="utf-8")
    for path, svg in drawn.items():
        ElementTree.fromstring(svg)
        assert f"figures/{path.name}" in readme
        assert len(svg) <= FIGURE_BYTES, path.name
    assert sum(map(len, drawn.values())) <= NOTE_BYTES


def test_check_notices_a_change_and_writes_nothing(tmp_path):
    script, svg = tmp_path / "figures.py", tmp_path / "figures" / "cell.svg"
    script.write_text(ONE_CELL.format(text="before"))
    assert figures.main([str(tmp_path)]) == 0
    assert figures.main([str(tmp_path), "--check"]) == 0

    script.write_text(ONE_CELL.format(text="after"))
    assert figures.main([str(tmp_path), "--check"]) == 1
    assert "before" in svg.read_text()


def test_a_folder_that_is_no_note_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        figures.main([str(tmp_path)])
    assert "has no figures.py" in capsys.readouterr().err
