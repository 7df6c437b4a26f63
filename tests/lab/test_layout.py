import numpy as np
import pycute
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cutegemm.lab.layout import Layout, Swizzle


def test_a_nested_layout_by_hand():
    layout = Layout.parse("(4,(2,2)):(2,(1,8))")
    assert layout.extents == (4, 4)
    assert layout(3, 2) == 3 * 2 + 0 * 1 + 1 * 8
    assert layout(np.arange(8)).tolist() == [0, 2, 4, 6, 1, 3, 5, 7]


@pytest.mark.parametrize(
    "text", ["Sw<3,3,3> o _0 o (_8,_64):(_64,_1)", "S<3,3,3> o 0 o (8,64):(64,1)"]
)
def test_both_languages_spell_the_same_swizzled_layout(text):
    layout = Layout.parse(text)
    assert layout == Layout((8, 64), (64, 1), Swizzle(3, 3, 3))
    # Row 5, chunk 3 of 8 elements moves to chunk 5 ^ 3 = 6.
    assert layout(5, 3 * 8 + 1) == 5 * 64 + 6 * 8 + 1


def test_a_swizzle_of_bytes_is_one_bit_lower_in_16_bit_elements():
    layout = Layout.parse("S<3,4,3> o 0 o (8,64):(64,1)").swizzling_bytes(2)
    assert layout.swizzle == Swizzle(3, 3, 3)


def test_a_stage_left_out_is_stage_0():
    layout = Layout.parse("(8,4,3):(4,1,32)")
    assert (layout(2, 1), layout(2, 1, 2)) == (9, 73)


@pytest.mark.parametrize("text", ["8:1", "(8):(1)", "((2,2),(4)):((1,8),(-2))"])
def test_printing_undoes_parsing(text):
    assert str(Layout.parse(text)) == text


@pytest.mark.parametrize("text", ["", "(8,4)", "(?,4):(4,1)", "(8,4:(4,1)", "(8,4):1", "0:1"])
def test_what_is_no_static_layout_is_refused(text):
    with pytest.raises(ValueError):
        Layout.parse(text)


@pytest.mark.parametrize("coordinate", [(8, 0), (0, -1), (32,), (0, 0, 0)])
def test_a_coordinate_outside_the_shape_is_refused(coordinate):
    with pytest.raises(ValueError):
        Layout.row_major(8, 4)(*coordinate)


leaves = st.tuples(st.integers(1, 4), st.integers(0, 20))
nested = st.recursive(
    leaves,
    lambda modes: st.lists(modes, min_size=1, max_size=3).map(
        lambda pairs: tuple(zip(*pairs, strict=True))
    ),
    max_leaves=5,
)


@given(nested)
def test_offsets_agree_with_nvidias_reference(shape_and_stride):
    ours, theirs = Layout(*shape_and_stride), pycute.Layout(*shape_and_stride)
    assert ours(np.arange(ours.size)).tolist() == [theirs(i) for i in range(ours.size)]
