"""What each warp of a block does, from its first tile to its last."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from cutegemm.kernels import stream_k
from cutegemm.kernels.cluster_split import ClusterEpilogue
from cutegemm.kernels.loader import Loader
from cutegemm.kernels.mainloop import Multiplier
from cutegemm.kernels.named_barriers import await_turn, pass_turn
from cutegemm.kernels.scheduler import Scheduler, Work
from cutegemm.kernels.strided_epilogue import StridedEpilogue
from cutegemm.kernels.thread_loader import ThreadLoader
from cutegemm.kernels.tma_epilogue import TmaEpilogue

LEAD_STEPS = 3  # of a tile, by when the stores of the tile before have left their buffers


@cute.jit
def produce(scheduler: Scheduler, loader: Loader | ThreadLoader) -> None:
    # Programmatic dependent launch: all up to the wait overlaps the end of the kernel before.
    ahead = scheduler.schedule.prefetch_a, scheduler.schedule.prefetch_b
    whole_tiles = Int32(scheduler.whole_count())
    if whole_tiles > 0:
        loader.prefetch(_whole(scheduler, 0), ahead)
    elif cutlass.const_expr(scheduler.config.split == "stream"):
        loader.prefetch(_shared(scheduler, 0), ahead)
    cute.arch.griddepcontrol_wait()  # that kernel may still be writing our operands
    cute.arch.griddepcontrol_launch_dependents()

    position = Uint32(0)
    for item in cutlass.range(whole_tiles, unroll=1):
        work = _whole(scheduler, item)
        loader.load(work, position)
        position += work.steps
    if cutlass.const_expr(scheduler.config.split == "stream"):
        for item in cutlass.range(Int32(scheduler.shared_count()), unroll=1):
            work = _shared(scheduler, item)
            loader.load(work, position)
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
        work = _whole(scheduler, item)
        lead = cutlass.min(LEAD_STEPS, work.steps)
        multiplier.begin(position)
        multiplier.proceed(position, 1, lead)
        if item > 0:
            epilogue.flush(_whole(scheduler, item - 1))
        bias = epilogue.prepare(work)
        multiplier.proceed(position, lead, work.steps)
        multiplier.end(position, work.steps)
        epilogue.finish(work, multiplier.acc, bias, done=item)
        position += work.steps
    if whole_tiles > 0:
        epilogue.flush(_whole(scheduler, whole_tiles - 1))

    if cutlass.const_expr(scheduler.config.split == "stream"):
        for item in cutlass.range(Int32(scheduler.shared_count()), unroll=1):
            work = _shared(scheduler, item)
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
        work = _whole(scheduler, item)
        position = Uint32(item) * work.steps
        bias = epilogue.prepare(work)
        if item > 0:
            # A phase tells only odd laps from even: a consumer that ran two laps ahead of the
            # other would take the other's stages for its own.
            await_turn(consumer)
        multiplier.begin(position)
        multiplier.proceed(position, 1, work.steps)
        if item + 1 < count:
            pass_turn(consumer)
        multiplier.end(position, work.steps)
        epilogue.finish(work, multiplier.acc, bias, done=item // 2)
    epilogue.drain()


def consume_split(
    scheduler: Scheduler, multiplier: Multiplier, epilogue: ClusterEpilogue, thread: Int32
) -> None:
    """The block's part of its cluster's only tile."""
    work = _whole(scheduler, 0)
    multiplier.multiply(Uint32(0), work.steps)
    epilogue.finish(work, multiplier.acc, thread)


def _whole(scheduler: Scheduler, item: Int32 | int) -> Work:
    return _signed(scheduler.whole(Uint32(item)))


def _shared(scheduler: Scheduler, item: Int32 | int) -> Work:
    return _signed(scheduler.shared(Uint32(item)))


def _signed(work: Work) -> Work:
    """The scheduler counts in Uint32, and CuTe's coordinates are Int32."""
    return Work(*(tuple(map(Int32, x)) if isinstance(x, tuple) else Int32(x) for x in work))
