"""The Hopper GEMM: a persistent block of one producer and up to three consumers.

    scheduler -> producer --TMA--> ring --wgmma--> consumer -> epilogue --TMA--> output

Each role walks the same list of tiles, at its own pace. While a consumer is in its epilogue the
producer is already filling the ring for the next tile.
"""

from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from cutegemm.kernels import stream_k
from cutegemm.kernels.activations import Activation
from cutegemm.kernels.arguments import DTYPES, Geometry, global_tensor
from cutegemm.kernels.cluster_split import ClusterEpilogue
from cutegemm.kernels.fusion import Fusion, Terms
from cutegemm.kernels.mainloop import Loader, Multiplier, stage_layouts
from cutegemm.kernels.named_barriers import await_turn, pass_turn
from cutegemm.kernels.ring import Ring
from cutegemm.kernels.scheduler import Scheduler, Work
from cutegemm.kernels.strided_epilogue import StridedEpilogue
from cutegemm.kernels.tma import TensorMap, buffers_at
from cutegemm.kernels.tma_epilogue import TmaEpilogue, staging_layout
from cutegemm.planning.schedule import CachePolicies, Schedule
from cutegemm.planning.spec import PRODUCER_REGISTERS, KernelSpec


class TensorMaps(NamedTuple):
    a: TensorMap
    b: TensorMap
    out: TensorMap | None
    c: TensorMap | None


class Gemm:
    """The host's side: describes the tensors to TMA and launches."""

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
        maps, terms = self._describe((a, b, out, c, bias), alpha, beta, geometry)
        cluster = Int32(schedule.splits.value) if config.split == "cluster" else config.multicast
        gemm_kernel(
            spec, self.activation, maps, terms, schedule, geometry.policies, workspace
        ).launch(
            grid=(Int32(schedule.workers.value), cluster, 1),
            block=(config.threads, 1, 1),
            cluster=(1, cluster, 1) if config.split == "cluster" or config.multicast > 1 else None,
            smem=spec.shared_bytes,
            min_blocks_per_mp=config.blocks_per_sm,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=True,
        )
        if cutlass.const_expr(config.split == "stream"):
            stream_k.launch_reduction(spec, self.activation, terms, schedule, workspace, stream)

    def _describe(
        self, addresses: tuple, alpha: Float32, beta: Float32, geometry: Geometry
    ) -> tuple[TensorMaps, Terms]:
        spec, signature = self.spec, self.spec.signature
        m, n, k, *batch = geometry.sizes
        by_tma = spec.epilogue == "tma"
        forms = (  # type, matrix shape, major mode
            (signature.dtype, (m, k), int(signature.a_major == "k")),
            (signature.dtype, (n, k), int(signature.b_major == "k")),
            (
                signature.out_dtype,
                (m, n),
                int(signature.out_major == "n") if signature.out_aligned else None,
            ),
            (signature.c_dtype, (m, n), 1 if by_tma else None),
            (signature.bias_dtype, (m, n), None),
        )
        *strides, bias_strides = geometry.strides
        # A 0 that the compiler can see lets one load of the bias serve every row.
        strides.append((0, *bias_strides[1:]) if signature.bias_along_n else bias_strides)
        mA, mB, mOut, mC, mBias = (
            dtype and global_tensor(address, dtype, (*shape, *batch), steps, major)
            for address, steps, (dtype, shape, major) in zip(addresses, strides, forms, strict=True)
        )
        a_layout, b_layout = stage_layouts(spec)
        maps = TensorMaps(
            TensorMap.to_load(mA, a_layout, spec.config.cluster_n),
            TensorMap.to_load(mB, b_layout, spec.config.cluster_m),
            TensorMap.to_store(mOut, staging_layout(spec)) if by_tma else None,
            TensorMap.to_load(mC, staging_layout(spec)) if by_tma and mC is not None else None,
        )
        return maps, Terms(alpha, beta, mOut, mC, mBias)


@cute.kernel
def gemm_kernel(
    spec: cutlass.Constexpr[KernelSpec],
    activation: cutlass.Constexpr[Activation | None],
    maps: TensorMaps,
    terms: Terms,
    schedule: Schedule,
    policies: CachePolicies,
    workspace: Int64,
) -> None:
    config = spec.config
    thread, warp = cute.arch.thread_idx()[0], cute.arch.warp_idx()
    producer_warp = 4 * config.consumers  # any warps after it are there to give up their registers
    worker, rank, _ = cute.arch.block_idx()  # a cluster is one column of the grid
    scheduler = Scheduler(config, schedule, Uint32(worker), Uint32(rank))
    fusion = Fusion(spec.signature, activation, terms)

    shared = SmemAllocator()
    stages = allocate_stages(spec, shared)
    if cutlass.const_expr(spec.epilogue == "cluster"):
        ring_memory = cute.recast_ptr(stages[0].iterator)
        epilogue = ClusterEpilogue(spec, fusion, ring_memory, rank, Int32(schedule.splits.value))
    elif cutlass.const_expr(spec.epilogue == "strided"):
        epilogue = StridedEpilogue.create(spec, fusion, shared, warp)
    else:
        epilogue = TmaEpilogue.create(spec, fusion, shared, maps[2:], policies.out, warp)
        if warp < producer_warp:
            epilogue.initialise()
    ring = Ring.allocate(spec, shared)

    if warp == producer_warp:
        for tensor_map in cutlass.range_constexpr(len(maps)):
            if cutlass.const_expr(maps[tensor_map] is not None):
                cpasync.prefetch_descriptor(maps[tensor_map].atom)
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
        if warp == producer_warp:
            produce(scheduler, Loader.create(ring, maps[:2], stages, policies, scheduler.rank))
    else:
        if cutlass.const_expr(config.moves_registers):
            cute.arch.setmaxregister_increase(config.consumer_registers)
        multiplier = Multiplier.create(spec, ring, stages, warp // 4 % config.team)
        cute.arch.griddepcontrol_wait()  # the kernel before may still read `out`, or write `c`
        if cutlass.const_expr(config.split == "cluster"):
            consume_split(scheduler, multiplier, epilogue, thread)
        elif cutlass.const_expr(config.pingpong):
            consume_in_turns(scheduler, multiplier, epilogue, warp // 4)
        else:
            consume_together(scheduler, multiplier, epilogue, workspace, thread)


def allocate_stages(spec: KernelSpec, shared: SmemAllocator) -> tuple[cute.Tensor, ...]:
    dtype = DTYPES[spec.signature.dtype]
    return tuple(
        buffers_at(shared.allocate_array(dtype, cute.cosize(layout), byte_alignment=1024), layout)
        for layout in stage_layouts(spec)
    )


def signed(work: Work) -> Work:
    """The scheduler counts in Uint32, and CuTe's coordinates are Int32."""
    return Work(*(tuple(map(Int32, x)) if isinstance(x, tuple) else Int32(x) for x in work))


@cute.jit
def produce(scheduler: Scheduler, loader: Loader) -> None:
    schedule = scheduler.schedule
    # Programmatic dependent launch: all up to the wait overlaps the end of the kernel before.
    whole_tiles = Int32(scheduler.whole_count())
    if whole_tiles > 0:
        loader.prefetch(signed(scheduler.whole(Uint32(0))), schedule.prefetch)
    if cutlass.const_expr(scheduler.config.split == "stream"):
        first, end = scheduler.shared_range()
        if whole_tiles == 0:
            loader.prefetch(signed(scheduler.shared(first)), schedule.prefetch)
    cute.arch.griddepcontrol_wait()  # that kernel may still be writing our operands
    cute.arch.griddepcontrol_launch_dependents()
    position = Uint32(0)
    for item in cutlass.range(whole_tiles, unroll=1):
        work = signed(scheduler.whole(Uint32(item)))
        loader.load(work, position, backwards=schedule.zigzag & item)
        position += work.steps
    if cutlass.const_expr(scheduler.config.split == "stream"):
        for tile in cutlass.range(Int32(first), Int32(end), unroll=1):
            work = signed(scheduler.shared(Uint32(tile)))
            loader.load(work, position, backwards=0)
            position += work.steps
    loader.ring.drain(position)


@cute.jit
def consume_together(
    scheduler: Scheduler,
    multiplier: Multiplier,
    epilogue: TmaEpilogue | StridedEpilogue,
    workspace: Int64,
    thread: Int32,
) -> None:
    """Cooperative consumers: each takes its own rows of every tile."""
    position = Uint32(0)
    whole_tiles = Int32(scheduler.whole_count())
    for item in cutlass.range(whole_tiles, unroll=1):
        multiplier.begin(position)
        work = signed(scheduler.whole(Uint32(item)))
        bias = epilogue.prepare(work)
        multiplier.proceed(position, work.steps)
        multiplier.end(position, work.steps)
        epilogue.finish(work, multiplier.acc, bias, done=item)
        position += work.steps
    if cutlass.const_expr(scheduler.config.split == "stream"):
        first, end = scheduler.shared_range()
        for tile in cutlass.range(Int32(first), Int32(end), unroll=1):
            work = signed(scheduler.shared(Uint32(tile)))
            multiplier.multiply(position, work.steps)
            stream_k.store_partial(multiplier.spec, workspace, work, multiplier.acc, thread)
            position += work.steps
    epilogue.drain()


@cute.jit
def consume_in_turns(
    scheduler: Scheduler,
    multiplier: Multiplier,
    epilogue: TmaEpilogue | StridedEpilogue,
    consumer: Int32,
) -> None:
    """Ping-pong consumers: one has the tensor cores while the other is in its epilogue."""
    count = Int32(scheduler.whole_count())
    for item in cutlass.range(consumer, count, 2, unroll=1):
        work = signed(scheduler.whole(Uint32(item)))
        position = Uint32(item) * work.steps
        bias = epilogue.prepare(work)
        if item > 0:
            # A phase tells only odd laps from even: a consumer that ran two laps ahead of the
            # other would take the other's stages for its own.
            await_turn(consumer)
        multiplier.begin(position)
        multiplier.proceed(position, work.steps)
        if item + 1 < count:
            pass_turn(consumer)
        multiplier.end(position, work.steps)
        epilogue.finish(work, multiplier.acc, bias, done=item // 2)
    epilogue.drain()


def consume_split(
    scheduler: Scheduler, multiplier: Multiplier, epilogue: ClusterEpilogue, thread: Int32
) -> None:
    """The block's part of its cluster's only tile."""
    work = signed(scheduler.whole(Uint32(0)))
    multiplier.multiply(Uint32(0), work.steps)
    epilogue.finish(work, multiplier.acc, thread)
