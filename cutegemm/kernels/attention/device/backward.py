"""The backward passes' consumer. With P the weights and dO the result's gradient:

    dP = dO @ v.T      dS = P * (dP - delta)      dq = dS @ k      dk = dS.T @ q      dv = P.T @ dO

dq sums over keys, and dk and dv over queries. One pass for both would have to add to one of them
from many blocks, in an order that changes or by making the blocks wait for each other. So there is
a pass for each, and both make the scores again: seven products in place of five, and the same bits
on every run. The pass for dk and dv works on the transposes, which its sums need as operand A.
"""

from collections.abc import Callable

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32
from cutlass.cute.nvgpu import warpgroup

from cutegemm.kernels.attention.arguments import Arguments
from cutegemm.kernels.attention.device import block as blocks
from cutegemm.kernels.attention.device import tiles
from cutegemm.kernels.attention.device.block import Block
from cutegemm.kernels.attention.device.producers import read_statistics
from cutegemm.kernels.attention.device.scores import (
    Place,
    find_place,
    hide,
    scale_and_cap,
    softmax_scale,
)
from cutegemm.kernels.attention.device.tiles import Step, Tile
from cutegemm.kernels.attention.spec import STATISTICS, AttentionSpec
from cutegemm.kernels.parts.fragments import column_of, first_column, make_accumulator, round_into
from cutegemm.kernels.parts.memory import aligned
from cutegemm.kernels.parts.named_barriers import await_turn, pass_turn
from cutegemm.kernels.parts.softmax import LOG2_E, exp2, map_rows

MINUS_LSE, MINUS_REST, DELTA = range(STATISTICS)


@cute.jit
def consume(spec: cutlass.Constexpr, arguments: Arguments, block: Block, consumer: Int32) -> None:
    position = Uint32(0)
    for item in cutlass.range(tiles.count_tiles(arguments.geometry), unroll=1):
        buffer, sums = blocks.resident_buffer(spec, block, item, consumer), _zeros(spec)
        block.tiles.wait_full(Uint32(item))
        record = blocks.tile_record(block, item)
        tile, place = tiles.read_tile(record), find_place(spec, arguments, record, consumer)
        own = _own_statistics(spec, arguments, tile, consumer)
        first_head, end_head = tiles.query_heads(spec, arguments.geometry, tile)
        for head in cutlass.range(first_head, end_head, unroll=1):
            walk = tiles.read_walk(spec, arguments, record, head)
            for index in cutlass.range(walk.first, walk.end, unroll=1):
                step = tiles.find_step(spec, walk, index)
                _step(spec, arguments, block, place, buffer, head, step, position, own, sums)
                position += 1
        _stage_results(spec, arguments, block, buffer, sums)
        blocks.finish_tile(block, item)


def _zeros(spec: AttentionSpec) -> tuple[cute.Tensor, ...]:
    sums = tuple(make_accumulator(spec.width(result)) for result in spec.operands.results)
    for each in sums:
        each.fill(0.0)
    return sums


def _own_statistics(
    spec: AttentionSpec, arguments: Arguments, tile: Tile, consumer: Int32
) -> tuple:
    """Read the statistics of the thread's two rows, if those are queries."""
    if spec.transposed:
        return ()
    rows = (tiles.find_row(spec, arguments.geometry, tile, consumer, i) for i in range(2))
    # A row past the end reads the matrix's first. Its results are dropped.
    tokens = ((x.head, tiles.choose(x.exists, x.token, -tile.resident.start)) for x in rows)
    return tuple(read_statistics(spec, arguments, tile, *each) for each in tokens)


def _reader(spec: AttentionSpec, block: Block, own: tuple, position: Uint32) -> Callable:
    """Return a function that gives one statistic for each of the thread's scores."""
    columns = spec.tiling.columns

    def read(statistic: int) -> list[Float32]:
        indices = range(columns // 2)
        if not spec.transposed:
            return [own[i // 2 % 2][statistic] for i in indices]
        plane = block.streams[0].stage(position) * STATISTICS + statistic
        start = block.statistics + plane * columns + first_column()
        pairs = [cute.make_tensor(aligned(start + column_of(i), 8), 2).load() for i in indices[::4]]
        return [pairs[i // 4][i % 2] for i in indices]

    return read


def _step(
    spec: AttentionSpec,
    arguments: Arguments,
    block: Block,
    place: Place,
    buffer: Int32,
    head: Int32,
    step: Step,
    position: Uint32,
    own: tuple,
    sums: tuple[cute.Tensor, ...],
) -> None:
    results, (first, second) = dict(zip(spec.operands.results, sums, strict=True)), block.streams
    scores, statistic = make_accumulator(spec.tiling.columns), _reader(spec, block, own, position)
    grads = None if spec.name == "dv" else make_accumulator(spec.tiling.columns)

    def await_grads() -> None:
        assert grads is not None
        warpgroup.wait_group(0)
        if "dv" not in results:
            second.release(position)
        for i, delta in enumerate(statistic(DELTA)):
            grads[i] = grads[i] - delta

    first.wait_full(position)
    await_turn(place.consumer)  # so that one consumer's exponentials run beside another's products
    blocks.start_scores(spec, block, 0, scores, buffer, position)
    second.wait_full(position)
    if grads is not None:
        blocks.start_scores(spec, block, 1, grads, buffer, position)
    pass_turn(place.consumer, spec.tiling.consumers)
    # The exponentials run beside the making of dP, unless a soft cap's derivative needs it first.
    if grads is not None and spec.signature.capped:
        await_grads()
    else:
        warpgroup.wait_group(int(grads is not None))
    scale_and_cap(spec, arguments, scores, grads)
    hide(spec, arguments, place, head, step, scores)
    scale = softmax_scale(spec, arguments)
    for i, (lse, rest) in enumerate(zip(statistic(MINUS_LSE), statistic(MINUS_REST), strict=True)):
        scores[i] = exp2(cute.math.fma(cute.math.fma(scores[i], scale, lse), Float32(LOG2_E), rest))
    if grads is not None:
        if not spec.signature.capped:
            await_grads()
        grads.store(grads.load() * scores.load())

    # dv sums the second streamed operand by P, and dq or dk the first by dS.
    terms = [(1, scores) if name == "dv" else (0, grads) for name in results]
    weights = [blocks.make_weights(spec) for _ in terms]
    for rounded, (_, exact) in zip(weights, terms, strict=True):
        round_into(rounded, exact)
    for total, rounded, (operand, _) in zip(sums, weights, terms, strict=True):
        blocks.start_sum(spec, block, operand, total, rounded, position)
    warpgroup.wait_group(0)
    if spec.transposed:
        first.release_lane(position)  # each lane has read statistics from the stage
    else:
        first.release(position)
    if "dv" in results:
        second.release(position)


def _stage_results(
    spec: AttentionSpec, arguments: Arguments, block: Block, buffer: Int32, sums: tuple
) -> None:
    for i, (name, total) in enumerate(zip(spec.operands.results, sums, strict=True)):
        if name != "dv":
            map_rows(total, lambda x, _: x * arguments.scale)
        blocks.stage_result(spec, block, i, total, buffer)
