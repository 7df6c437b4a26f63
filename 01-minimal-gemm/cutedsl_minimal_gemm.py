"""Note 01 in the DSL: out = a @ b.T (+ c) at 16×8×8 in fp16, with one tensor-core instruction."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import cuda.bindings.driver as cuda
import cutlass
from cutlass import cute
from minimal_gemm import NOTE

from cutegemm.lab.capture import capture
from cutegemm.lab.layout import Layout
from cutegemm.lab.traffic import sectors


def make_mma() -> cute.TiledMma:
    # mma.sync.m16n8k8. The two types are those of A and B, and of C and D, in D = A B + C.
    op = cute.nvgpu.warp.MmaF16BF16Op(cutlass.Float16, cutlass.Float16, (16, 8, 8))
    return cute.make_tiled_mma(op)


@cute.kernel
def minimal_gemm(
    mma: cute.TiledMma, gA: cute.Tensor, gB: cute.Tensor, gC: cute.Tensor | None, gD: cute.Tensor
) -> None:
    # The elements that the instruction expects from this thread. Views: nothing moves yet.
    thread, _, _ = cute.arch.thread_idx()
    thr_mma = mma.get_slice(thread)
    tCgA = thr_mma.partition_A(gA)  # (MMA, MMA_M, MMA_K) = ((2, 2), 1, 1)
    tCgB = thr_mma.partition_B(gB)  # (MMA, MMA_N, MMA_K) = (2, 1, 1)
    tCgD = thr_mma.partition_C(gD)  # (MMA, MMA_M, MMA_N) = ((2, 2), 1, 1)

    # Registers of the same shapes: the fragments.
    tCrA = mma.make_fragment_A(tCgA)
    tCrB = mma.make_fragment_B(tCgB)
    tCrC = mma.make_fragment_C(tCgD)

    cute.autovec_copy(tCgA, tCrA)
    cute.autovec_copy(tCgB, tCrB)
    if cutlass.const_expr(gC is not None):
        cute.autovec_copy(thr_mma.partition_C(gC), tCrC)
    else:
        tCrC.fill(0.0)
    cute.gemm(mma, tCrC, tCrA, tCrB, tCrC)  # all 32 threads issue it together
    cute.autovec_copy(tCrC, tCgD)


@cute.jit
def launch(
    a: cute.Tensor, b: cute.Tensor, c: cute.Tensor | None, out: cute.Tensor, stream: cuda.CUstream
) -> None:
    mma = make_mma()
    minimal_gemm(mma, a, b, c, out).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)


def predict(spec: lab.Spec) -> dict[str, float | str]:
    """Who holds what, and the memory traffic that follows, from the MMA object above."""
    mma = capture(lambda: {"mma": make_mma()})["mma"]
    a, b, c = (
        sectors(operand, Layout.row_major(*operand.tile), element_bytes=2)
        for operand in (mma.a, mma.b, mma.c)
    )
    loads = [a, b, c] if spec.case.c else [a, b]
    requests = sum(load.requests for load in loads)
    return {
        "A": str(mma.a),
        "B": str(mma.b),
        "C": str(mma.c),
        "global load requests": requests,
        lab.LOAD_SECTORS: sum(load.sectors for load in loads) / requests,
        "global store requests": c.requests,
        lab.STORE_SECTORS: c.per_request,
    }


KERNEL = lab.Dsl(NOTE, launch, predict)

if __name__ == "__main__":
    lab.main(KERNEL)
