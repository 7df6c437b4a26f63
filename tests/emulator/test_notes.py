"""The notes' kernels in the emulator: their flags draw no report, and their counts are ncu's."""

import copy

import pytest

from cutegemm import lab
from cutegemm.lab.emulation import check_emulated, counted
from cutegemm.lab.folders import note_folders, scripts
from cutegemm.lab.kernel import HOPPER_ARCH, import_kernel

FOLDERS = {int(folder.name[:2]): folder for folder in note_folders()}


def emulated(number, case, flags, language="dsl"):
    kernel = copy.copy(import_kernel(scripts(FOLDERS[number])[language]))
    kernel.arch = HOPPER_ARCH
    spec = kernel.note.shrunk(kernel.note.spec(kernel.note.cases[case - 1], flags))
    verdict, run = check_emulated(kernel, spec)
    assert verdict.passed, verdict.remark
    assert not run.clues
    return kernel, spec, counted(run.counts)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("language", "swizzle", "loads", "stores"),
    [
        ("dsl", 0, 3584, 1792),
        slow("dsl", 1, 1536, 768),
        slow("dsl", 2, 512, 256),
        ("dsl", 3, 0, 0),
        slow("cpp", 3, 0, 0),
        slow("cpp", 0, 3584, 1792),
    ],
)
def test_note_06_has_the_counts_that_ncu_gave_on_an_h100(language, swizzle, loads, stores):
    _, _, counts = emulated(6, 1, {"swizzle": swizzle}, language)
    assert counts == {
        "global load requests": 64,
        lab.LOAD_SECTORS: 16,
        "global store requests": 64,
        lab.STORE_SECTORS: 16,
        lab.SHARED_LOAD_CONFLICTS: loads,
        lab.SHARED_STORE_CONFLICTS: stores,
    }


@pytest.mark.parametrize(("vector", "sectors"), [(2, 8), (4, 8), (8, 16)])
def test_note_04_has_the_sectors_that_ncu_gave_on_an_h100(vector, sectors):
    kernel, spec, counts = emulated(4, 3, {"vector": vector})
    assert counts[lab.LOAD_SECTORS] == sectors
    assert counts.items() <= kernel.predict(spec).items()


@pytest.mark.sweep
def test_tensor_maps_from_cpp_deliver_the_predicted_bytes():
    _, spec, counts = emulated(7, 1, {}, "cpp")
    assert spec.case.shape == (201, 264, 328)
    assert counts["bytes that TMA loaded"] == 2 * 2 * 6 * 49152  # 2 × 2 blocks of 6 steps


@pytest.mark.parametrize(
    ("number", "case", "flags"),
    [
        (3, 2, {"warps_m": 1, "warps_n": 4, "permute": True}),
        (7, 1, {"stages": 3, "tile_n": 128, "swizzle": False}),
        (8, 1, {"pingpong": True}),
        slow(5, 2, {"tile": 32}),
        slow(5, 2, {"tile": 192}),
        slow(6, 2, {"stages": 1}),
        slow(6, 2, {"stages": 4}),
        slow(7, 3, {"stages": 1, "in_flight": 0}),
        slow(8, 3, {"persistent": False, "band": 1, "cluster": 1}),
        slow(8, 3, {"reallocate": False, "stages": 2}),
        slow(9, 4, {"tile_m": 64, "tile_n": 64, "split": 8}),
        slow(9, 4, {"tile_m": 64, "tile_n": 256, "split": 3}),
        slow(10, 2, {"promote": False, "cluster": 1}),
        slow(10, 3, {"pingpong": True}),
        slow(10, 3, {"staged": False}),
        slow(11, 6, {"pingpong": True}),
        slow(11, 6, {"cluster": 2}),
        slow(11, 5, {"pingpong": True, "cluster": 2}),
    ],
    ids=str,
)
def test_a_flag_draws_no_report(number, case, flags):
    _, spec, _ = emulated(number, case, flags)
    assert flags.items() <= spec.settings.items()
