"""Notes 00, 03 and 04: the two languages build the same layouts, which do what the text says."""

import sys

import pytest

from cutegemm import lab
from cutegemm.lab.capture import capture, described
from cutegemm.lab.folders import ROOT, scripts
from cutegemm.lab.kernel import import_kernel


def load(folder):
    """A note's C++ kernel, and the module of its port."""
    launcher, port = scripts(ROOT / folder).values()
    import_kernel(port)
    return import_kernel(launcher), sys.modules[port.stem]


def test_the_introduction_prints_the_same_in_both_languages(run_once):
    cpp, dsl = (run_once(script).stdout for script in scripts(ROOT / "00-intro").values())
    assert "((2,4),(2,2)):((8,1),(16,4))" in dsl
    assert cpp == dsl


@pytest.mark.parametrize("flags", [{}, {"warps_m": 1, "warps_n": 1, "permute": True}], ids=str)
def test_both_languages_build_the_same_tiled_mma(flags):
    kernel, port = load("03-tiled-mma")
    spec = kernel.note.spec(kernel.note.cases[0], flags)
    in_dsl = capture(lambda: {"mma": port.make_mma(**spec.settings)})
    assert described(kernel.library(spec)) == in_dsl


@pytest.mark.parametrize("warps_n", [1, 2, 4])
def test_the_permutation_gives_each_thread_adjacent_columns(warps_n):
    _, port = load("03-tiled-mma")
    output = capture(lambda: {"mma": port.make_mma(2, warps_n, True)})["mma"].c
    for thread in range(output.threads):
        columns = sorted({column for _, column in output.held_by(thread)})
        assert columns == list(range(columns[0], columns[0] + 8 // warps_n))


@pytest.mark.parametrize("vector", [4, 8])
def test_both_languages_build_the_same_tiled_copies(vector):
    kernel, port = load("04-tiled-copy")
    spec = kernel.note.spec(kernel.note.cases[-1], {"vector": vector})
    assert described(kernel.library(spec)) == capture(lambda: port.make_copies(vector))


@pytest.mark.parametrize("vector", [2, 4, 8])
@pytest.mark.parametrize("operand", ["a", "b"])
def test_a_load_once_reordered_is_the_fragment(operand, vector):
    _, port = load("04-tiled-copy")

    def build():
        mma = port.make_mma(vector)
        order = port.memory_order(getattr(mma, f"tv_layout_{operand.upper()}_tiled"), vector)
        return {"mma": mma, "order": order, **port.make_copies(vector)}

    made = capture(build)
    loaded, wanted = made[f"load_{operand}"].dst, getattr(made["mma"], operand)
    order = made["order"](range(loaded.values))
    assert sorted(order) == list(range(wanted.values))
    assert (wanted.coords[:, order] == loaded.coords).all()


@pytest.mark.parametrize(
    ("vector", "requests_a_warp_per_32_columns", "sectors"), [(2, 16, 8), (4, 8, 8), (8, 4, 16)]
)
def test_predicted_loads_by_hand(vector, requests_a_warp_per_32_columns, sectors):
    kernel, port = load("04-tiled-copy")
    predicted = port.predict(kernel.note.spec(kernel.note.cases[-1], {"vector": vector}))
    assert predicted["global load requests"] == 128 * 128 * 4 * 128 * requests_a_warp_per_32_columns
    assert predicted[lab.LOAD_SECTORS] == sectors


@pytest.mark.parametrize(
    ("folder", "shape"),
    [
        ("03-tiled-mma", (48, 32, 16)),
        ("03-tiled-mma", (32, 32, 8)),
        ("04-tiled-copy", (32, 48, 32)),
        ("04-tiled-copy", (32, 32, 16)),
    ],
)
def test_a_shape_that_the_tiles_do_not_cover_is_refused(folder, shape):
    kernel, _ = load(folder)
    with pytest.raises(ValueError, match="multiple"):
        kernel.note.spec(lab.Case(*shape))
