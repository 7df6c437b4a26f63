import cutlass
import cutlass.cute as cute
import pytest

from cutegemm.lab.capture import capture, parse_description
from cutegemm.lab.layout import Layout


@pytest.fixture(scope="module")
def objects():
    def build():
        bf16 = cutlass.BFloat16
        mma = cute.make_tiled_mma(cute.nvgpu.warp.MmaF16BF16Op(bf16, cutlass.Float32, (16, 8, 16)))
        ldmatrix = cute.make_copy_atom(cute.nvgpu.warp.LdMatrix8x8x16bOp(False, 4), bf16)
        rows = cute.make_layout((8, 64), stride=(64, 1))
        return {
            "mma": mma,
            "load": cute.make_tiled_copy_A(ldmatrix, mma),
            "smem": cute.make_composed_layout(cute.make_swizzle(3, 3, 3), 0, rows),
        }

    return capture(build)


def test_an_mma_has_the_fragments_of_the_instruction(objects):
    mma = objects["mma"]
    assert mma.a.held_by(5)[::2] == [(1, 2), (9, 2), (1, 10), (9, 10)]
    assert mma.b.held_by(5) == [(1, 2), (1, 3), (1, 10), (1, 11)]
    assert mma.c.held_by(5) == [(1, 2), (1, 3), (9, 2), (9, 3)]


def test_ldmatrix_reads_rows_and_writes_fragments(objects):
    load = objects["load"]
    assert load.src.held_by(17) == [(1, column) for column in range(8, 16)]
    assert load.src.atom_values == 8
    assert load.dst.held_by(5) == objects["mma"].a.held_by(5)


def test_a_description_from_cpp_reads_the_same(objects):
    described = parse_description('{"smem":{"layout":"Sw<3,3,3> o _0 o (_8,_64):(_64,_1)"}}')
    assert isinstance(objects["smem"], Layout)
    assert described["smem"] == objects["smem"]
