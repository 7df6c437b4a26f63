"""Compile the GEMM of cutile_kernels.py, check it against cuBLAS and time it."""

from typing import Any

import with_cutile
from tile_cases import GEMMS, validate_gemm
from tile_kernel import Call

from cutegemm import lab


def plan(spec: lab.Spec, x: Any, sm_count: int) -> Call:
    """To cuTile a cluster is one block, with a larger tile."""
    case, cluster = spec.case, spec["cluster"]
    tile_m, tile_n = 128 * cluster, spec["tile_n"]
    blocks = -(-case.m // tile_m) * -(-case.n // tile_n)
    if spec["persistent"]:
        blocks = min(blocks, sm_count // cluster)
    constants = tile_m, tile_n, 16 // cluster, case.activation or "", spec["latency"] or None
    hints = {"num_ctas": cluster, "num_worker_warps": spec["warps"] or None}
    return Call("gemm", blocks, (x.a, x.b, x.c, x.bias, x.out, *constants), hints)


NOTE = lab.Note(
    cases=GEMMS,
    flags={
        "persistent": lab.Flag(True, "one block for each SM, or one for each tile"),
        "tile_n": lab.Flag(256, "columns of a tile", choices=(128, 256)),
        "warps": lab.Flag(8, "the hint num_worker_warps; 0 gives none", choices=(0, 4, 8)),
        "cluster": lab.Flag(1, "the hint num_ctas; each takes 128 rows", choices=(1, 2)),
        "latency": lab.Flag(0, "the loads' hint; 0 gives none", choices=range(11)),
    },
    ladder={"cuTile": {"latency": 6}},
    hopper=True,
    validate=validate_gemm,
)
KERNEL = with_cutile.CuTile(NOTE, with_cutile.KERNELS, plan)

if __name__ == "__main__":
    with_cutile.main(KERNEL)
