"""Note 02 in the DSL: one MMA again, with a type each for A, B and the output, and sums in float.

bf16 uses one of the DSL's atoms. e4m3 × e5m2, which it lacks, uses one written here.
"""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import cuda.bindings.driver as cuda
import cutlass
from cutlass import cute
from mixed_precision_gemm import NOTE

from cutegemm.lab.capture import capture
from cutegemm.lab.layout import Layout
from cutegemm.lab.threads import ThreadMap
from cutegemm.lab.traffic import sectors


class Fp8Atom:
    """mma.sync.m16n8k32 for e4m3 × e5m2: the instruction, and what its registers mean."""

    def __init__(self) -> None:
        # (thread, value) -> column-major index in the tile
        self.tv_layout_A = cute.make_layout(((4, 8), (4, 2, 2)), stride=((64, 1), (16, 8, 256)))
        self.tv_layout_B = cute.make_layout(((4, 8), (4, 2)), stride=((32, 1), (8, 128)))
        self.tv_layout_C = cute.make_layout(((4, 8), (2, 2)), stride=((32, 1), (16, 8)))

    def fma(self, tCrA: cute.Tensor, tCrB: cute.Tensor, tCrC: cute.Tensor) -> None:
        a = cute.recast_tensor(tCrA, cutlass.Int32)  # four FP8 values in each register
        b = cute.recast_tensor(tCrB, cutlass.Int32)
        tCrC[0], tCrC[1], tCrC[2], tCrC[3] = cute.arch.inline_ptx(
            "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e5m2.f32 "
            "{ {$w0}, {$w1}, {$w2}, {$w3} }, { {$r0}, {$r1}, {$r2}, {$r3} }, "
            "{ {$r4}, {$r5} }, { {$r6}, {$r7}, {$r8}, {$r9} };",
            write_only_types=[cutlass.Float32] * 4,
            read_only_args=[a[0], a[1], a[2], a[3], b[0], b[1], tCrC[0], tCrC[1], tCrC[2], tCrC[3]],
        )


def make_atom(bits: int) -> cute.MmaAtom | Fp8Atom:
    if bits == 8:
        return Fp8Atom()
    op = cute.nvgpu.warp.MmaF16BF16Op(cutlass.BFloat16, cutlass.Float32, (16, 8, 8))
    return cute.make_mma_atom(op)


def partition(tile: cute.Tensor, tv_layout: cute.Layout, thread: cutlass.Int32) -> cute.Tensor:
    """What partition_A does for one atom: index the tile by (thread, value), and fix the thread."""
    values = cute.composition(tile, tv_layout)[thread, None]
    return cute.append_ones(values, up_to_rank=3)  # the atom fits once in each direction


@cute.kernel
def mixed_precision_gemm(
    gA: cute.Tensor, gB: cute.Tensor, gC: cute.Tensor | None, gD: cute.Tensor
) -> None:
    atom = make_atom(gA.element_type.width)
    thread, _, _ = cute.arch.thread_idx()
    tCgA = partition(gA, atom.tv_layout_A, thread)  # (MMA, 1, 1)
    tCgB = partition(gB, atom.tv_layout_B, thread)
    tCgD = partition(gD, atom.tv_layout_C, thread)

    tCrA = cute.make_rmem_tensor(tCgA.shape, gA.element_type)
    tCrB = cute.make_rmem_tensor(tCgB.shape, gB.element_type)
    tCrC = cute.make_rmem_tensor(tCgD.shape, cutlass.Float32)
    tCrD = cute.make_rmem_tensor(tCgD.shape, gD.element_type)  # tCrC, in the output's type

    cute.autovec_copy(tCgA, tCrA)
    cute.autovec_copy(tCgB, tCrB)
    if cutlass.const_expr(gC is not None):
        cute.autovec_copy(partition(gC, atom.tv_layout_C, thread), tCrD)
        tCrC.store(tCrD.load().to(cutlass.Float32))  # widening is exact
    else:
        tCrC.fill(0.0)
    if cutlass.const_expr(isinstance(atom, Fp8Atom)):
        atom.fma(tCrA, tCrB, tCrC)
    else:
        cute.gemm(atom, tCrC, tCrA, tCrB, tCrC)
    tCrD.store(tCrC.load().to(gD.element_type))  # round once, to nearest
    cute.autovec_copy(tCrD, tCgD)


@cute.jit
def launch(
    a: cute.Tensor, b: cute.Tensor, c: cute.Tensor | None, out: cute.Tensor, stream: cuda.CUstream
) -> None:
    mixed_precision_gemm(a, b, c, out).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)


def thread_maps(case: lab.Case) -> list[ThreadMap]:
    """The TV layouts of A, B and C in the case's atom."""

    def layouts() -> dict[str, cute.Layout]:
        atom = make_atom(8 * case.dtype.itemsize)
        return {"A": atom.tv_layout_A, "B": atom.tv_layout_B, "C": atom.tv_layout_C}

    tiles = (case.m, case.k), (case.n, case.k), (case.m, case.n)
    return [ThreadMap(*pair) for pair in zip(capture(layouts).values(), tiles, strict=True)]


def predict(spec: lab.Spec) -> dict[str, float | str]:
    """Who holds what, and the memory traffic that follows, from the atom's layouts."""
    maps = thread_maps(spec.case)
    a, b, c = (
        sectors(operand, Layout.row_major(*operand.tile), element_bytes=dtype.itemsize)
        for operand, dtype in zip(maps, spec.case.types, strict=True)
    )
    loads = [a, b, c] if spec.case.c else [a, b]
    requests = sum(load.requests for load in loads)
    return {
        **{name: str(operand) for name, operand in zip("ABC", maps, strict=True)},
        "global load requests": requests,
        lab.LOAD_SECTORS: sum(load.sectors for load in loads) / requests,
        "global store requests": c.requests,
        lab.STORE_SECTORS: c.per_request,
    }


KERNEL = lab.Dsl(NOTE, launch, predict)

if __name__ == "__main__":
    lab.main(KERNEL)
