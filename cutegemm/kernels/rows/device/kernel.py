"""Launches a row kernel, and picks its body."""

from collections.abc import Callable

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from cutegemm.kernels.rows.device import norms, rope, softmax, sums
from cutegemm.kernels.rows.device.block import Block, shared_bytes
from cutegemm.kernels.rows.spec import MAX_LEADING, MAX_THREADS, Geometry, RowSpec, Tiling

BODIES = {
    "softmax": softmax.forward,
    "softmax_backward": softmax.backward,
    "rms_norm": norms.forward,
    "rms_norm_backward": norms.backward,
    "layer_norm": norms.forward,
    "layer_norm_backward": norms.backward,
    "rope": rope.rotate,
    "rope_backward": rope.rotate,
}


def host_function(spec: RowSpec) -> tuple[Callable, tuple]:
    @cute.jit
    def launch(
        addresses: tuple, partials: Int64, eps: Float32, geometry: Geometry, stream: CUstream
    ) -> None:
        """`partials` is a workspace of float32: (`spec.sums`, clusters, width)."""
        tiling = geometry.tiling
        row_kernel.set_name_prefix(f"cutegemm_{spec.kind}")
        row_kernel(spec, addresses, partials, eps, geometry).launch(
            grid=(tiling.clusters, tiling.cluster, 1),
            cluster=(1, tiling.cluster, 1) if spec.clustered else None,
            block=(*(tiling.lanes, tiling.levels)[:: -1 if spec.columns else 1], 1),
            max_number_threads=(MAX_THREADS, 1, 1),
            min_blocks_per_mp=spec.resident_threads // MAX_THREADS,
            smem=shared_bytes(spec, tiling),
            # With the GEMM's carveout, the two can share an SM while one ends and the other begins.
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=True,
        )
        if cutlass.const_expr(bool(spec.sums)):
            sums.launch_totals(spec, addresses, partials, geometry, stream)

    def integers(count: int) -> tuple:
        return tuple(Int64(0) for _ in range(count))

    strides = tuple(integers(MAX_LEADING + 1) for _ in spec.operands)
    tiling = Tiling._make(Int32(0) for _ in Tiling._fields)
    geometry = Geometry(Int64(0), integers(MAX_LEADING + 1), strides, Int64(0), tiling)
    return launch, (integers(len(spec.operands)), Int64(0), Float32(0), geometry)


@cute.kernel
def row_kernel(
    spec: cutlass.Constexpr[RowSpec],
    addresses: tuple,
    partials: Int64,
    eps: Float32,
    geometry: Geometry,
) -> None:
    BODIES[spec.kind](Block(spec, addresses, partials, eps, geometry))
