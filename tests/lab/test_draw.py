from xml.etree import ElementTree

import pytest

from cutegemm.lab import draw
from cutegemm.lab.layout import Layout
from cutegemm.lab.threads import ThreadMap

FRAGMENT = ThreadMap(Layout.parse("((4,8),(2,2)):((32,1),(16,8))"), (16, 8))
LDMATRIX = ThreadMap(Layout.parse("((16,2),8):((1,128),16)"), (16, 16), 8)


def lines(panel):
    """The words of each line of text in a figure."""
    root = ElementTree.fromstring(panel.svg())
    return [" ".join(text.itertext()) for text in root.iterfind(".//{*}text")]


def test_a_layout_shows_its_offsets():
    shown = lines(draw.layout_grid(Layout.parse("(2,3):(1,2)"), title="A < B"))
    assert shown[:4] == ["A < B", "(2,3):(1,2)", "0 2 4", "1 3 5"]


def test_a_thread_map_joins_a_threads_neighbouring_values():
    assert lines(draw.thread_map(FRAGMENT, values=False))[1] == "T4 T5 T6 T7"
    assert lines(draw.thread_map(FRAGMENT))[17] == "V2 V3 V2 V3 V2 V3 V2 V3"


def test_a_footprint_counts_its_sectors():
    shown = lines(draw.footprint(FRAGMENT, Layout.row_major(16, 64), element_bytes=2))
    assert "128 B wanted, 256 B moved: 8 sectors in 8 lines" in shown
    assert "28 29 30 31" in shown


@pytest.mark.parametrize(
    ("layout", "load"),
    [("(16,64):(64,1)", "8 0 0 0 0 0 0 0"), ("S<3,3,3> o 0 o (16,64):(64,1)", "1 1 1 1 1 1 1 1")],
)
def test_a_bank_map_shows_the_load_on_each_bank(layout, load):
    assert load in lines(draw.bank_map(Layout.parse(layout), element_bytes=2, access=LDMATRIX))


def test_a_timeline_is_drawn_to_scale():
    panel = draw.timeline({"load": [draw.Span(0, 1), draw.Span(1, 4)]}, width=400)
    bars = list(ElementTree.fromstring(panel.svg()).iterfind(".//{*}rect"))[1:]
    assert [bar.get("width") for bar in bars] == ["100", "300"]


def test_a_tile_order_numbers_each_tile_once():
    shown = lines(draw.tile_order([(0, 0), (1, 0), (1, 1), (0, 1)], wave=2))
    assert shown[:3] == ["first wave reads 2 strips of A, 1 of B", "0 3", "1 2"]
    with pytest.raises(ValueError, match="twice"):
        draw.tile_order([(0, 0), (0, 0)], wave=2)
