"""A softmax in Triton: a block for each row, which it reads once."""

# In a kernel an annotation can change what is compiled, so only the constants have one.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import with_triton  # isort: skip (first, because it explains a missing Triton)

import triton
import triton.language as tl
from tile_cases import SOFTMAXES, Rows, Softmax
from tile_kernel import Call

from cutegemm import lab


@triton.jit
def softmax(x, out, n, WIDTH: tl.constexpr):
    n = n // 8 * 8  # as in triton_gemm.py: rows start on 16 bytes
    start, columns = tl.program_id(0) * n, tl.arange(0, WIDTH)
    row = tl.load(x + start + columns, columns < n, other=-float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + start + columns, weights * (1 / tl.sum(weights)), columns < n)


def plan(spec: lab.Spec[Softmax], x: Rows, sm_count: int) -> Call:
    case, options = spec.case, {"num_warps": spec["warps"], "enable_fp_fusion": True}
    return Call(softmax, case.m, (x.x, x.out, case.n, case.width), options)


NOTE = lab.Note(
    cases=SOFTMAXES,
    flags={"warps": lab.Flag(4, "Triton's num_warps", choices=(1, 2, 4, 8, 16, 32))},
    hopper=True,
    small=(5, 4096),
)
KERNEL = with_triton.Triton(NOTE, __file__, plan)

if __name__ == "__main__":
    with_triton.main(KERNEL)
