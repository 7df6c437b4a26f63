"""The forward pass's consumer: out = softmax(q @ k.T) @ v, a block of keys at a time.

The schedule is FlashAttention-3's. A step starts its own scores together with the sum of the step
before. The consumers take turns at that, so that one's softmax runs beside another's products.
From the exponentials to the rounding there is no branch, so that ptxas can interleave them.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32
from cutlass.cute.nvgpu import warpgroup

from cutegemm.kernels.attention.arguments import Arguments
from cutegemm.kernels.attention.device import block as blocks
from cutegemm.kernels.attention.device import tiles
from cutegemm.kernels.attention.device.block import Block
from cutegemm.kernels.attention.device.scores import find_place, hide, scale_and_cap, softmax_scale
from cutegemm.kernels.attention.device.splits import store_log_sum_exp, store_partial
from cutegemm.kernels.parts.fragments import first_column, make_accumulator, round_into
from cutegemm.kernels.parts.named_barriers import await_turn, pass_turn
from cutegemm.kernels.parts.softmax import OnlineSoftmax, map_rows, normaliser


@cute.jit
def consume(spec: cutlass.Constexpr, arguments: Arguments, block: Block, consumer: Int32) -> None:
    position = Uint32(0)
    for item in cutlass.range(tiles.count_tiles(arguments.geometry), unroll=1):
        position = _attend(spec, arguments, block, consumer, item, position)


@cute.jit
def _attend(
    spec: cutlass.Constexpr,
    arguments: Arguments,
    block: Block,
    consumer: Int32,
    item: Int32,
    position: Uint32,
) -> Uint32:
    """Compute one tile, and return the streams' position after it."""
    (keys, values), buffer = block.streams, blocks.resident_buffer(spec, block, item, consumer)
    scores, weights = make_accumulator(spec.tiling.columns), blocks.make_weights(spec)
    out = make_accumulator(spec.signature.value_width)
    out.fill(0.0)
    softmax = OnlineSoftmax.start(softmax_scale(spec, arguments))
    takes_turns = spec.tiling.consumers > 1

    block.tiles.wait_full(Uint32(item))
    record = blocks.tile_record(block, item)
    place, head = find_place(spec, arguments, record, consumer), tiles.read_tile(record).head
    walk = tiles.read_walk(spec, arguments, record, head)
    if walk.first < walk.end:
        step = tiles.find_step(spec, walk, walk.first)
        keys.wait_full(position)
        blocks.start_scores(spec, block, 0, scores, buffer, position)
        warpgroup.wait_group(0)
        keys.release(position)
        scale_and_cap(spec, arguments, scores)
        hide(spec, arguments, place, head, step, scores)
        softmax.raise_maxima(scores)
        softmax.exponentiate(scores)
        round_into(weights, scores)

        for index in cutlass.range(walk.first + 1, walk.end, unroll=1):
            following = tiles.find_step(spec, walk, index)
            keys.wait_full(position + 1)
            if cutlass.const_expr(takes_turns):
                await_turn(consumer)
            blocks.start_scores(spec, block, 0, scores, buffer, position + 1)
            values.wait_full(position)
            blocks.start_sum(spec, block, 1, out, weights, position)
            if cutlass.const_expr(takes_turns):
                pass_turn(consumer, spec.tiling.consumers)
            warpgroup.wait_group(1)  # the scores are ready, and the sum is still being made
            keys.release(position + 1)
            scale_and_cap(spec, arguments, scores)
            hide(spec, arguments, place, head, following, scores)
            is_outgrown = softmax.is_outgrown(scores)
            if is_outgrown:  # the warps may differ in this, so neither branch can hold a wait
                softmax.raise_maxima(scores)
            softmax.exponentiate(scores)
            warpgroup.wait_group(0)  # or the sum would read the new weights, or write `out` late
            values.release(position)
            round_into(weights, scores)
            if is_outgrown:
                softmax.rescale(out)
            position += 1

        values.wait_full(position)
        blocks.start_sum(spec, block, 1, out, weights, position)
        warpgroup.wait_group(0)
        values.release(position)
        position += 1
    _finish(spec, arguments, block, consumer, item, softmax, out)
    return position


@cute.jit
def _finish(
    spec: cutlass.Constexpr,
    arguments: Arguments,
    block: Block,
    consumer: Int32,
    item: Int32,
    softmax: OnlineSoftmax,
    out: cute.Tensor,
) -> None:
    geometry, totals = arguments.geometry, softmax.totals()
    tile = tiles.read_tile(blocks.tile_record(block, item))
    is_whole = geometry.order.splits.value == 1
    if is_whole:
        _normalise(out, totals)
        blocks.stage_result(
            spec, block, 0, out, blocks.resident_buffer(spec, block, item, consumer)
        )
    blocks.finish_tile(block, item)
    for i in cutlass.range_constexpr(2):
        row = tiles.find_row(spec, geometry, tile, consumer, i)
        query = Int64(tiles.query_index(spec, geometry, tile, row.head, row.token))
        if row.exists:
            if not is_whole:
                store_partial(
                    spec, arguments, query, tile.split, out, i, softmax.maxima[i], totals[i]
                )
            elif first_column() == 0:
                store_log_sum_exp(spec, arguments, query, softmax.maxima[i], totals[i])


def _normalise(out: cute.Tensor, totals: list[Float32]) -> None:
    factors = [normaliser(total) for total in totals]
    map_rows(out, lambda x, row: x * factors[row])
