"""The Hopper GEMM: a persistent block of two producer warps and up to three consumer warpgroups.

    scheduler -> producer --TMA--> ring --wgmma--> consumer -> epilogue --TMA--> output

This file launches the kernel and assembles its parts. roles.py sets them to work.
"""

from typing import Any

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32
from cutlass.memory import SmemAllocator

from cutegemm.kernels import roles, stream_k
from cutegemm.kernels.activations import Activation
from cutegemm.kernels.arguments import DTYPES, Geometry, global_tensors
from cutegemm.kernels.cluster_split import ClusterEpilogue
from cutegemm.kernels.fusion import Fusion, Terms
from cutegemm.kernels.loader import Loader, OperandMaps
from cutegemm.kernels.mainloop import Multiplier, stage_layouts
from cutegemm.kernels.ring import Ring
from cutegemm.kernels.scheduler import Scheduler
from cutegemm.kernels.strided_epilogue import StridedEpilogue
from cutegemm.kernels.thread_loader import ThreadLoader
from cutegemm.kernels.tma import TensorMap, buffers_at
from cutegemm.kernels.tma_epilogue import TmaEpilogue, staging_layout
from cutegemm.planning.schedule import CachePolicies, Schedule
from cutegemm.planning.spec import PRODUCER_REGISTERS, KernelSpec


class Gemm:
    """The host's side: describes the tensors to TMA, and launches."""

    def __init__(self, spec: KernelSpec, activation: Activation | None) -> None:
        self.spec = spec
        self.activation = activation

    @cute.jit
    def __call__(
        self,
        a: Int64,
        b: Int64,
        out: Int64,
        c: Int64,
        bias: Int64,
        workspace: Int64,
        alpha: Float32,
        beta: Float32,
        geometry: Geometry,
        stream: cuda.CUstream,
    ) -> None:
        spec, config, schedule = self.spec, self.spec.config, geometry.schedule
        mA, mB, mOut, mC, mBias = global_tensors(spec, (a, b, out, c, bias), geometry)
        operands, maps = self._operands(mA, mB), self._epilogue_maps(mOut, mC)
        terms = Terms(alpha, beta, mOut, mC, mBias)
        cluster = Int32(schedule.splits.value) if config.split == "cluster" else config.multicast
        gemm_kernel(
            spec, self.activation, operands, maps, terms, schedule, geometry.policies, workspace
        ).launch(
            grid=(Int32(schedule.workers.value), cluster, 1),
            block=(config.threads, 1, 1),
            cluster=(1, cluster, 1) if config.split == "cluster" or config.multicast > 1 else None,
            smem=spec.shared_bytes,
            min_blocks_per_mp=config.blocks_per_sm,
            preferred_smem_carveout=100,  # left out, the DSL asks a GPU for it while compiling
            stream=stream,
            use_pdl=True,
        )
        if cutlass.const_expr(config.split == "stream"):
            stream_k.launch_reduction(spec, self.activation, terms, schedule, workspace, stream)

    def _operands(self, mA: cute.Tensor, mB: cute.Tensor) -> tuple[OperandMaps | cute.Tensor, ...]:
        """An operand that TMA cannot address stays a plain tensor."""
        spec, signature, config = self.spec, self.spec.signature, self.spec.config
        (a_layout, b_layout), (a_piece, b_piece) = stage_layouts(spec), spec.piece_rows
        if signature.a_aligned:
            mA = OperandMaps.of(mA, a_layout, config.cluster_n, signature.a_major == "k", a_piece)
        if signature.b_aligned:
            mB = OperandMaps.of(mB, b_layout, config.cluster_m, signature.b_major == "k", b_piece)
        return mA, mB

    def _epilogue_maps(self, mOut: cute.Tensor, mC: cute.Tensor | None) -> tuple:
        if self.spec.epilogue != "tma":
            return None, None
        layout = staging_layout(self.spec)
        c = None if mC is None else TensorMap.to_load(mC, layout)
        return TensorMap.to_store(mOut, layout), c


@cute.kernel
def gemm_kernel(
    spec: cutlass.Constexpr[KernelSpec],
    activation: cutlass.Constexpr[Activation | None],
    operands: tuple,
    epilogue_maps: tuple,
    terms: Terms,
    schedule: Schedule,
    policies: CachePolicies,
    workspace: Int64,
) -> None:
    config = spec.config
    thread, warp = cute.arch.thread_idx()[0], cute.arch.warp_idx()
    producer_warp = 4 * config.consumers
    worker, rank, _ = cute.arch.block_idx()  # a cluster is one column of the grid
    scheduler = Scheduler(config, schedule, Uint32(worker), Uint32(rank))
    fusion = Fusion(spec.signature, activation, terms)

    shared = SmemAllocator()
    stages = allocate_stages(spec, shared)
    epilogue = make_epilogue(spec, fusion, shared, stages, epilogue_maps, scheduler, policies)
    if cutlass.const_expr(spec.epilogue == "tma"):
        if warp < producer_warp:
            epilogue.initialise()
    ring = Ring.allocate(spec, shared)

    if warp == producer_warp:
        prefetch_descriptors(operands, epilogue_maps)
        with cute.arch.elect_one():
            ring.initialise()
    # No thread, of this block or of one that multicasts to it, uses a barrier before it is set up.
    cute.arch.mbarrier_init_fence()
    if cutlass.const_expr(config.multicast > 1):
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()

    if warp >= producer_warp:
        if cutlass.const_expr(config.moves_registers):
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        if cutlass.const_expr(config.thread_loads):
            roles.produce(scheduler, ThreadLoader.create(spec, ring, operands, stages, policies))
        else:  # any further warps are only there to give up their registers
            for x in cutlass.range_constexpr(2):  # a, b
                if warp == producer_warp + x:
                    operand = operands[x], stages[x], policies[x]
                    roles.produce(scheduler, Loader.create(ring, x, *operand, scheduler.rank))
    else:
        if cutlass.const_expr(config.moves_registers):
            cute.arch.setmaxregister_increase(config.consumer_registers)
        multiplier = Multiplier.create(spec, ring, stages, warp // 4 % config.team)
        cute.arch.griddepcontrol_wait()  # the kernel before may still read `out`, or write `c`
        if cutlass.const_expr(config.split == "cluster"):
            roles.consume_split(scheduler, multiplier, epilogue, thread)
        elif cutlass.const_expr(config.pingpong):
            roles.consume_in_turns(scheduler, multiplier, epilogue, warp // 4)
        else:
            roles.consume_together(scheduler, multiplier, epilogue, workspace, thread)


def make_epilogue(
    spec: KernelSpec,
    fusion: Fusion,
    shared: SmemAllocator,
    stages: tuple[cute.Tensor, ...],
    maps: tuple,
    scheduler: Scheduler,
    policies: CachePolicies,
) -> Any:
    warp = cute.arch.warp_idx()
    if spec.epilogue == "tma":
        return TmaEpilogue.create(spec, fusion, shared, maps, policies.out, warp)
    if spec.epilogue == "strided":
        return StridedEpilogue.create(spec, fusion, shared, warp)
    rank, splits = Int32(scheduler.rank), Int32(scheduler.schedule.splits.value)
    return ClusterEpilogue(spec, fusion, cute.recast_ptr(stages[0].iterator), rank, splits)


def prefetch_descriptors(operands: tuple, epilogue_maps: tuple) -> None:
    loads = [each for maps in operands if isinstance(maps, OperandMaps) for each in maps]
    for tensor_map in filter(None, (*loads, *epilogue_maps)):
        tensor_map.prefetch_descriptor()


def allocate_stages(spec: KernelSpec, shared: SmemAllocator) -> tuple[cute.Tensor, ...]:
    dtype = DTYPES[spec.signature.dtype]
    return tuple(
        buffers_at(shared.allocate_array(dtype, cute.cosize(layout), byte_alignment=1024), layout)
        for layout in stage_layouts(spec)
    )
