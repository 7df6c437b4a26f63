"""The Hopper GEMM: a persistent block of two producer warps and up to three consumer warpgroups.

    scheduler -> producer --TMA--> pipeline --wgmma--> consumer -> epilogue --TMA--> output

This file launches the kernel and assembles its parts. roles.py sets them to work.
"""

from collections.abc import Callable
from typing import Any

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32
from cutlass.memory import SmemAllocator

from cutegemm.kernels.gemm.config import PRODUCER_REGISTERS
from cutegemm.kernels.gemm.device import groups, roles, stream_k
from cutegemm.kernels.gemm.device.any_width import AnyWidthMainLoop
from cutegemm.kernels.gemm.device.arguments import Tensors, placeholders
from cutegemm.kernels.gemm.device.block_scales import ScaleLoader, allocate_scales
from cutegemm.kernels.gemm.device.chunks import Chunks
from cutegemm.kernels.gemm.device.cluster_split import ClusterEpilogue
from cutegemm.kernels.gemm.device.fusion import EpilogueArguments, Fusion
from cutegemm.kernels.gemm.device.loader import Loader, describe_operands
from cutegemm.kernels.gemm.device.mainloop import FixedMainLoop, MainLoop, stage_panels
from cutegemm.kernels.gemm.device.packed import PackedLoader, UnpackingMainLoop
from cutegemm.kernels.gemm.device.promotion import PromotingMainLoop
from cutegemm.kernels.gemm.device.split_floats import SplitMainLoop
from cutegemm.kernels.gemm.device.staging import Staging, StagingMaps
from cutegemm.kernels.gemm.device.strided_epilogue import StridedEpilogue
from cutegemm.kernels.gemm.device.thread_loader import ThreadLoader
from cutegemm.kernels.gemm.device.tma_epilogue import TmaEpilogue
from cutegemm.kernels.gemm.plan import CachePolicies, Geometry
from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.kernels.gemm.terms import Activation
from cutegemm.kernels.parts.hardware import WARP
from cutegemm.kernels.parts.pipeline import Pipeline
from cutegemm.kernels.parts.schedule import Schedule
from cutegemm.kernels.parts.scheduler import Scheduler
from cutegemm.kernels.parts.tma import TensorMap


def host_function(spec: KernelSpec) -> tuple[Callable, tuple]:
    @cute.jit
    def launch(values: tuple, geometry: Geometry, stream: cuda.CUstream) -> None:
        """Describe the tensors to TMA, and launch. `values` is `spec.addresses`, then scalars."""
        config, schedule, staged = spec.config, geometry.schedule, spec.epilogue == "tma"
        at, scalars = dict(zip(spec.addresses, values, strict=False)), values[len(spec.addresses) :]
        tensors = Tensors.of(spec, at, geometry)
        width = Int32(schedule.width) if cutlass.const_expr(config.narrowest) else None
        inputs = (
            describe_operands(spec, tensors, geometry, width),
            tensors.block_scales,
            geometry.image,
        )
        maps = StagingMaps.of(spec, tensors, width) if cutlass.const_expr(staged) else ()
        arguments = EpilogueArguments(scalars, tensors.outs, tensors.loads, tensors.partials)
        scratch = at.get("workspace", Int64(0)), at.get("tile_list", Int64(0))
        cluster = Int32(schedule.splits.value * schedule.cluster_m.value * schedule.cluster_n)

        if cutlass.const_expr(spec.signature.groups is not None):
            groups.launch_listing(spec, at, geometry, tensors.outs[0], stream)
        gemm_kernel.set_name_prefix(kernel_name(spec))
        gemm_kernel(spec, *inputs, maps, arguments, schedule, geometry.policies, *scratch).launch(
            grid=(Int32(schedule.workers.value), cluster, 1),
            block=(spec.budget.threads, 1, 1),
            cluster=(1, cluster, 1),
            smem=spec.shared_bytes,
            min_blocks_per_mp=config.blocks_per_sm,
            preferred_smem_carveout=100,  # left out, the DSL asks a GPU for it while compiling
            stream=stream,
            use_pdl=True,
        )
        if cutlass.const_expr(config.split == "stream"):
            stream_k.launch_reduction(spec, arguments, schedule, *scratch, stream)

    return launch, placeholders(spec)


def kernel_name(spec: KernelSpec) -> str:
    """Name the kernel for profilers. The DSL's own name is cut off before it tells the tile."""
    config, signature = spec.config, spec.signature
    functions = (term.function for term in signature.terms if isinstance(term, Activation))
    words = (
        f"cutegemm_{config.tile_m}x{config.tile_n}",
        "pingpong" * config.pingpong,
        "swapped" * (signature.out_major == "m"),
        signature.dtype,
        signature.packing.code if signature.packing else "",
        "split" * signature.splits_floats,
        "im2col" * (signature.im2col is not None),
        "grouped" * bool(signature.groups),
        "joined" * bool(spec.joined_names),
        *(load.name for load in signature.tensor_loads),
        "gated" * signature.gated,
        *(function if function.isidentifier() else "custom" for function in functions),
        *(type(term).__name__.lower() for term in signature.terms if term.reduces),
    )
    return "_".join(filter(None, words))


@cute.kernel
def gemm_kernel(
    spec: cutlass.Constexpr[KernelSpec],
    operands: tuple,
    block_scales: tuple,
    walk: tuple,
    epilogue_maps: tuple,
    arguments: EpilogueArguments,
    schedule: Schedule,
    policies: CachePolicies,
    workspace: Int64,
    tile_list: Int64,
) -> None:
    config, budget = spec.config, spec.budget
    thread, warp = cute.arch.thread_idx()[0], cute.arch.warp_idx()
    producer_warp = 4 * config.consumers
    worker, rank, _ = map(Uint32, cute.arch.block_idx())  # a cluster is one column of the grid
    extent = arguments.outs[0].shape[:2]
    scheduler = groups.make_scheduler(spec, schedule, extent, worker, rank, tile_list)
    fusion = Fusion(spec.signature, arguments)

    shared = SmemAllocator()
    stages = allocate_stages(spec, shared, schedule)
    epilogue = make_epilogue(spec, fusion, shared, stages, epilogue_maps, scheduler, policies)
    if cutlass.const_expr(spec.epilogue == "tma"):
        if warp < producer_warp:
            epilogue.staging.initialise()
    sScales = allocate_scales(spec, shared)
    pipeline = allocate_pipeline(spec, shared, scheduler)

    if warp == 0:
        with cute.arch.elect_one():
            pipeline.initialise(*count_arrivals(spec, pipeline))
    if warp == 1:
        with cute.arch.elect_one():
            prefetch_descriptors((operands, epilogue_maps))
    pipeline.announce_setup(budget.threads // WARP - producer_warp)

    if warp >= producer_warp:
        if cutlass.const_expr(budget.moves_registers):
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        if cutlass.const_expr(config.thread_loads):
            threads = ThreadLoader.create(spec, pipeline, operands, stages, policies)
            roles.produce(scheduler, threads)
        else:
            for x in cutlass.range_constexpr(2):  # a, b
                if warp == producer_warp + x:
                    operand = walk, x, operands[x], stages[x], policies[x]
                    roles.produce(scheduler, make_loader(spec, pipeline, scheduler, operand))
            if cutlass.const_expr(spec.signature.block_scaling):
                if warp >= producer_warp + 2:
                    scales = ScaleLoader(spec, pipeline, warp % 2, block_scales, sScales)
                    roles.produce(scheduler, scales)
            elif warp >= producer_warp + 2:  # these are only there to give up their registers
                pipeline.await_setup(producer=True)
    else:
        if cutlass.const_expr(budget.moves_registers):
            cute.arch.setmaxregister_increase(budget.registers)
        main_loop = make_main_loop(spec, schedule, pipeline, stages, sScales)
        pipeline.await_setup(producer=False)
        cute.arch.griddepcontrol_wait()  # the kernel before may still read `out`, or write `c`
        ready = scheduler.after_wait()
        if cutlass.const_expr(config.split == "cluster"):
            roles.consume_split(ready, main_loop, epilogue, thread)
        elif cutlass.const_expr(config.pingpong):
            roles.consume_in_turns(ready, main_loop, epilogue, warp // 4)
        else:
            roles.consume_together(ready, main_loop, epilogue, workspace, thread)


def allocate_pipeline(spec: KernelSpec, shared: SmemAllocator, scheduler: Scheduler) -> Pipeline:
    config, schedule, (*_, rows, columns) = spec.config, scheduler.schedule, scheduler.cluster()
    stages = schedule.stages if config.narrowest else config.stages
    blocks = Int32(rows * columns) if config.can_multicast else 1
    return Pipeline.allocate(
        shared, spec.most_stages, stages, schedule.stages_reciprocal, blocks, config.consumers
    )


def count_arrivals(spec: KernelSpec, pipeline: Pipeline) -> tuple[int, Int32 | int]:
    """Count the arrivals that fill a stage, and those that empty it."""
    scale_lanes = WARP if spec.signature.block_scaling else 0  # each arrives for itself
    loaders = 1 + 4 if spec.config.thread_loads else 2  # announcements, and warps that store
    return loaders + scale_lanes, 4 * spec.config.team * (pipeline.blocks + scale_lanes)


def make_loader(spec: KernelSpec, pipeline: Pipeline, scheduler: Scheduler, operand: tuple) -> Any:
    _, index, tensors, (_, memory), policy = operand
    if spec.signature.packing and index == 0:
        return PackedLoader(spec, pipeline, tensors, memory, policy)
    return Loader.create(spec, pipeline, scheduler, *operand)


def make_main_loop(
    spec: KernelSpec, schedule: Schedule, pipeline: Pipeline, stages: tuple, sScales: tuple
) -> MainLoop:
    part = cute.arch.warp_idx() // 4 % spec.config.team  # which rows of a tile are this consumer's
    if spec.signature.packing:
        return UnpackingMainLoop.create(spec, pipeline, stages, part)
    if spec.config.narrowest:
        return AnyWidthMainLoop.create(spec, pipeline, stages, part, Int32(schedule.variant))
    plain = FixedMainLoop.create(spec, pipeline, tuple(panels.at(x) for panels, x in stages), part)
    if spec.signature.splits_floats:
        return SplitMainLoop.around(plain)
    return PromotingMainLoop.around(plain, sScales, part) if spec.signature.promotes else plain


def make_epilogue(
    spec: KernelSpec,
    fusion: Fusion,
    shared: SmemAllocator,
    stages: tuple,
    maps: Any,
    scheduler: Scheduler,
    policies: CachePolicies,
) -> Any:
    warp = cute.arch.warp_idx()
    if spec.epilogue == "tma":
        width = Int32(scheduler.width) if spec.config.narrowest else spec.columns
        staging = Staging.create(Chunks(spec, warp), width, shared, maps, policies.out)
        return TmaEpilogue.create(fusion, staging, shared)
    if spec.epilogue == "strided":
        return StridedEpilogue.create(spec, fusion, shared, warp)
    rank, splits = Int32(scheduler.rank), Int32(scheduler.schedule.splits.value)
    return ClusterEpilogue(spec, fusion, stages[0][1], rank, splits)


def prefetch_descriptors(maps: Any) -> None:
    if isinstance(maps, TensorMap):
        maps.prefetch_descriptor()
    elif isinstance(maps, tuple):
        for each in maps:
            prefetch_descriptors(each)


def allocate_stages(spec: KernelSpec, shared: SmemAllocator, schedule: Schedule) -> tuple:
    """Return, for a and for b, the stages' layout and their memory. All of a's come first."""
    flexible = spec.config.narrowest > 0
    a, b = stage_panels(spec, Int32(schedule.width) if flexible else None)
    sA = shared.allocate_array(
        a.dtype, spec.pipeline_bytes // spec.signature.item_bytes, byte_alignment=1024
    )
    fixed = spec.a_bytes // spec.signature.item_bytes
    size = Int32(schedule.stages) * a.buffer_size if flexible else fixed
    return (a, sA), (b, cute.recast_ptr(sA + size, dtype=b.dtype))
