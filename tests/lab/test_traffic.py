"""Sectors and bank conflicts, against values worked by hand."""

import pytest

from cutegemm.lab.layout import Layout
from cutegemm.lab.threads import ThreadMap
from cutegemm.lab.traffic import BankConflicts, Sectors, bank_conflicts, sectors

# Lane t holds row t // 4, columns 2 (t % 4) and the next, and the same 8 rows down.
FRAGMENT = ThreadMap(Layout.parse("((4,8),(2,2)):((32,1),(16,8))"), (16, 8))
# Lane t names 8 elements of row t % 16, from column 8 (t // 16).
LDMATRIX_X4 = ThreadMap(Layout.parse("((16,2),8):((1,128),16)"), (16, 16), 8)
LDMATRIX_X2 = ThreadMap(Layout.parse("((16,2),8):((1,0),16)"), (16, 8), 8)
# Eight lanes side by side cover a row of 64.
ROWS = ThreadMap(Layout.parse("((8,4),8):((32,1),4)"), (4, 64), 8)
COLUMN = ThreadMap(Layout.parse("(32,1):(1,0)"), (32, 1))
WIDE = Layout.row_major(64, 4096)
SWIZZLED = Layout.parse("S<3,3,3> o 0 o (64,64):(64,1)")


def test_owners():
    assert FRAGMENT.held_by(6) == [(1, 4), (1, 5), (9, 4), (9, 5)]
    assert FRAGMENT.owners(9, 5) == [(6, 3)]
    assert LDMATRIX_X2.owners(3, 1) == [(3, 1), (19, 1)]


def test_maps_are_equal_as_functions():
    assert ThreadMap(Layout.parse("((4,8),1):((1,4),0)"), (32, 1)) == COLUMN
    assert ThreadMap(Layout.parse("((4,8),1):((8,1),0)"), (32, 1)) != COLUMN


def test_a_fragment_uses_half_of_each_sector():
    # Each of two requests takes 16 bytes from each of 8 rows.
    assert sectors(FRAGMENT, WIDE, element_bytes=2) == Sectors(4, 2, 16, 8, 16)


def test_the_same_fragment_of_a_packed_matrix_wastes_nothing():
    assert sectors(FRAGMENT, Layout.row_major(16, 8), element_bytes=2) == Sectors(4, 2, 8, 8, 2)


def test_whole_rows_fill_whole_lines():
    assert sectors(ROWS, WIDE, element_bytes=2) == Sectors(16, 1, 16, 16, 4)


def test_rows_that_start_inside_a_sector_spill_into_a_fifth():
    # Rows start at bytes 0, 272, 544 and 816: the second and the fourth in mid-sector.
    assert sectors(ROWS, Layout.row_major(4, 136), element_bytes=2).sectors == 4 + 5 + 4 + 5


def test_a_larger_tile_and_a_narrower_access_multiply_the_requests():
    assert sectors(ROWS, WIDE, element_bytes=2, tile=(8, 128)).requests == 4
    assert sectors(ROWS, WIDE, element_bytes=2, access_bytes=4) == Sectors(4, 4, 64, 16, 16)


@pytest.mark.parametrize(("pitch", "ways"), [(1, 1), (2, 2), (32, 32), (33, 1), (0, 1)])
def test_a_column_of_words(pitch, ways):
    column = Layout((32, 1), (pitch, 1))
    assert bank_conflicts(COLUMN, column, element_bytes=4) == BankConflicts(4, 1, ways, 1, ways)


def test_two_halves_of_a_word_do_not_conflict():
    assert bank_conflicts(COLUMN, Layout((32, 1), (1, 1)), element_bytes=2).conflicts == 0


@pytest.mark.parametrize(
    ("layout", "ways"),
    [
        (Layout.row_major(16, 64), 8),
        (Layout.row_major(16, 32), 4),
        (Layout.row_major(16, 72), 1),
        (SWIZZLED, 1),
        (Layout.parse("S<2,3,3> o 0 o (16,64):(64,1)"), 2),
    ],
)
def test_ldmatrix_goes_matrix_by_matrix(layout, ways):
    found = bank_conflicts(LDMATRIX_X4, layout, element_bytes=2)
    assert found == BankConflicts(16, 1, 4 * ways, 4, ways)


def test_ldmatrix_x2_has_two_phases():
    assert bank_conflicts(LDMATRIX_X2, SWIZZLED, element_bytes=2).wavefronts == 2


def test_lanes_of_different_phases_do_not_conflict():
    assert bank_conflicts(ROWS, Layout.row_major(4, 64), element_bytes=2).conflicts == 0


def test_impossible_accesses_are_refused():
    with pytest.raises(ValueError, match="aligned runs of 8"):
        sectors(ROWS, Layout((4, 64), (1, 4)), element_bytes=2)
    with pytest.raises(ValueError, match="aligned runs of 8"):
        sectors(ROWS, Layout.row_major(4, 68), element_bytes=2)
    with pytest.raises(ValueError, match="not a multiple"):
        sectors(ROWS, WIDE, element_bytes=2, tile=(6, 64))
    with pytest.raises(ValueError, match="whole number of warps"):
        sectors(ThreadMap(Layout.parse("(8,1):(1,0)"), (8, 1)), WIDE, element_bytes=2)
    with pytest.raises(ValueError, match="outside"):
        ThreadMap(Layout.parse("(32,2):(1,32)"), (32, 1))
