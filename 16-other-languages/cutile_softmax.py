"""Compile the softmax of cutile_kernels.py, check it against torch and time it."""

import with_cutile
from tile_cases import SOFTMAXES, Rows, Softmax
from tile_kernel import Call

from cutegemm import lab


def plan(spec: lab.Spec[Softmax], x: Rows, sm_count: int) -> Call:
    hints = {"occupancy": spec["occupancy"] or None}
    return Call("softmax", spec.case.m, (x.x, x.out, spec.case.width, spec["tma"]), hints)


NOTE = lab.Note(
    cases=SOFTMAXES,
    flags={
        "tma": lab.Flag(False, "the hint allow_tma"),
        "occupancy": lab.Flag(0, "the hint of blocks on an SM; 0 gives none", (0, 1, 2, 4, 8)),
    },
    hopper=True,
)
KERNEL = with_cutile.CuTile(NOTE, with_cutile.KERNELS, plan)

if __name__ == "__main__":
    with_cutile.main(KERNEL)
