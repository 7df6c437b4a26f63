"""What each warp of a block does, from its first tile to its last."""

from typing import Any, TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from cutegemm.kernels.gemm.device.cluster_split import ClusterEpilogue
from cutegemm.kernels.gemm.device.mainloop import MainLoop
from cutegemm.kernels.gemm.device.stream_k import Workspace
from cutegemm.kernels.gemm.device.strided_epilogue import StridedEpilogue
from cutegemm.kernels.gemm.device.tma_epilogue import TmaEpilogue
from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.kernels.parts.named_barriers import await_turn, pass_turn
from cutegemm.kernels.parts.scheduler import Scheduler, Work, select, signed

MOST_LEAD = 64
LEAD_STEPS = 3  # of a tile, by when the stores of the tile before have left their buffers

Epilogue: TypeAlias = TmaEpilogue | StridedEpilogue


@cute.jit
def produce(scheduler: Scheduler, loader: Any) -> None:
    """Load a block's tiles. A short call waits for its first load, so all else is done early.

    `loader` is a `Loader`, or another class with its methods.
    """
    listed, streams = loader.spec.signature.groups is not None, loader.spec.config.split == "stream"
    if cutlass.const_expr(listed):
        cute.arch.griddepcontrol_wait()  # the kernel before writes the list of tiles
        scheduler = scheduler.after_wait()
    whole_tiles, work = Int32(scheduler.whole_count()), _whole(scheduler, 0)
    if cutlass.const_expr(not listed):
        ahead = scheduler.schedule.prefetch_a, scheduler.schedule.prefetch_b
        if whole_tiles > 0:
            loader.prefetch(work, ahead)
        elif cutlass.const_expr(streams):
            loader.prefetch(_shared(scheduler, 0), ahead)
    loader.pipeline.await_setup(producer=True)
    # Programmatic dependent launch: all up to here overlaps the end of the kernel before.
    cute.arch.griddepcontrol_wait()  # that kernel may still be writing our operands
    cute.arch.griddepcontrol_launch_dependents()

    position = Uint32(0)
    for item in cutlass.range(whole_tiles, unroll=1):
        loader.load(work, position)
        position = loader.pipeline.after(position, work.steps)
        if item + 1 < whole_tiles:
            work = _whole(scheduler, item + 1)
    if cutlass.const_expr(streams):  # a loop of their own, since rotation makes every step longer
        for item in cutlass.range(Int32(scheduler.shared_count()), unroll=1):
            part = _shared(scheduler, item)
            loader.load(part, position)
            position = loader.pipeline.after(position, part.steps)
    loader.pipeline.drain(position)


@cute.jit
def consume_together(
    scheduler: Scheduler, main_loop: MainLoop, epilogue: Epilogue, workspace: Int64, thread: Int32
) -> None:
    """Cooperative consumers: each takes its own rows of every tile, whole tiles first."""
    config = main_loop.spec.config
    streams = config.split == "stream"
    position, first_row = Uint32(0), epilogue.chunks.first_row()
    whole_tiles = Int32(scheduler.whole_count())
    tiles = whole_tiles + (Int32(scheduler.shared_count()) if cutlass.const_expr(streams) else 0)
    for item in cutlass.range(tiles, unroll=1):
        work = _whole(scheduler, item)
        if cutlass.const_expr(streams):
            if item >= whole_tiles:
                work = _shared(scheduler, item - whole_tiles)
        # A consumer whose rows are all beyond the edge takes only the one step that its loops need.
        needed = select(work.top + first_row < work.bottom, work.steps, 1)
        lead = _lead(scheduler, needed)
        main_loop.begin(position)
        if cutlass.const_expr(config.narrowest):  # each copy of its wgmmas takes long to compile
            for leg in cutlass.range(2, unroll=1):
                main_loop.proceed(position, leg * lead, select(leg, needed, lead))
                if leg == 0:
                    _between_tiles(scheduler, epilogue, work, item, whole_tiles)
        else:
            main_loop.proceed(position, 0, lead)
            _between_tiles(scheduler, epilogue, work, item, whole_tiles)
            main_loop.proceed(position, lead, needed)
        main_loop.end(position, needed)
        main_loop.pass_by(position, needed, work.steps)
        if item < whole_tiles:
            epilogue.finish(work, main_loop.acc, done=item)
        elif cutlass.const_expr(streams):
            if work.top + first_row < work.bottom:
                Workspace(main_loop.spec, scheduler, workspace).store(main_loop.acc, work, thread)
        position = main_loop.pipeline.after(position, work.steps)
    if (whole_tiles > 0) & (tiles == whole_tiles):
        epilogue.flush(_whole(scheduler, whole_tiles - 1))
    epilogue.drain()


@cute.jit
def _between_tiles(
    scheduler: Scheduler, epilogue: Epilogue, work: Work, item: Int32, whole_tiles: Int32
) -> None:
    """End one tile's epilogue and start the next one's, while the tensor cores work."""
    if (item > 0) & (item <= whole_tiles):
        epilogue.flush(_whole(scheduler, item - 1))
    if item < whole_tiles:
        epilogue.prepare(work)


@cute.jit
def consume_in_turns(
    scheduler: Scheduler, main_loop: MainLoop, epilogue: Epilogue, consumer: Int32
) -> None:
    """Ping-pong consumers: one has the tensor cores while the other is in its epilogue."""
    count = Int32(scheduler.whole_count())
    spec = main_loop.spec
    position, loads_tile = (
        Uint32(consumer * _steps(spec, scheduler, 0)),
        spec.signature.count("tile") > 0,
    )
    for item in cutlass.range(consumer, count, 2, unroll=1):
        work, steps = _whole(scheduler, item), _steps(spec, scheduler, item)
        if cutlass.const_expr(not loads_tile):
            epilogue.prepare(work)
        if item > 0:
            # A phase tells only odd laps from even: a consumer that ran two laps ahead of the
            # other would take the other's stages for its own.
            await_turn(consumer)
        main_loop.begin(position)
        if cutlass.const_expr(loads_tile):
            lead = _lead(scheduler, steps)
            for leg in cutlass.range(2, unroll=1):
                main_loop.proceed(position, leg * lead, select(leg, steps, lead))
                if leg == 0:
                    epilogue.prepare(work)
        else:
            main_loop.proceed(position, 0, steps)
        if item + 1 < count:
            pass_turn(consumer)
        main_loop.end(position, work.steps)
        epilogue.finish(work, main_loop.acc, done=item // 2)
        position = main_loop.pipeline.after(position, steps + _steps(spec, scheduler, item + 1))
    epilogue.drain()


@cute.jit
def consume_split(
    scheduler: Scheduler, main_loop: MainLoop, epilogue: ClusterEpilogue, thread: Int32
) -> None:
    """Compute the block's part of its cluster's only tile. Groups may leave a cluster none."""
    listed = main_loop.spec.signature.groups is not None
    if scheduler.whole_count() > 0 if cutlass.const_expr(listed) else True:
        work = _whole(scheduler, 0)
        main_loop.begin(Uint32(0))
        main_loop.proceed(Uint32(0), 0, work.steps)
        main_loop.end(Uint32(0), work.steps)
        epilogue.finish(work, main_loop.acc, thread)


def _steps(spec: KernelSpec, scheduler: Scheduler, item: Int32 | int) -> Int32:
    """Count a whole tile's steps. Only groups along K make them differ.

    There is always one. A compiler that doubts it may start the epilogue's arithmetic ahead of the
    last wait for the wgmmas, and ptxas then serialises every wgmma.
    """
    if spec.signature.groups == "k":
        return cutlass.max(_whole(scheduler, item).steps, 1)
    return cutlass.max(Int32(scheduler.schedule.steps.value), 1)


def _whole(scheduler: Scheduler, item: Int32 | int) -> Work:
    return signed(scheduler.whole(Uint32(item)))


def _shared(scheduler: Scheduler, item: Int32 | int) -> Work:
    return signed(scheduler.shared(Uint32(item)))


def _lead(scheduler: Scheduler, steps: Int32) -> Int32:
    """Count the steps that come before a tile's epilogue loads, and the last tile's late stores.

    Each worker has its own number. If all asked at once, the operands would queue behind them.
    """
    span = cutlass.max(cutlass.min(steps - 2 * LEAD_STEPS, MOST_LEAD), 0)
    later = scheduler.schedule.workers.divmod(scheduler.worker * Uint32(span))[0]
    return cutlass.min(LEAD_STEPS + Int32(later), steps)
