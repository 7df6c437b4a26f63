"""A stable counting sort of the tokens' choices, in one launch and with no atomics.

A slot is one choice of one token. Block e reads every slot twice: to count those that come before
expert e's, and to place its own. One more block takes the slots that name no expert.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint32
from cutlass.memory import SmemAllocator

from cutegemm.kernels.experts.spec import RouteSpec
from cutegemm.kernels.parts.hardware import WARP, ceil_div
from cutegemm.kernels.parts.memory import at

WARPS = 16
IN_FLIGHT = 8  # loads of a lane
BATCH = IN_FLIGHT * WARP


class Routing(NamedTuple):
    indices: Any  # this and the next four are addresses
    ends: Any
    slots: Any
    tokens: Any
    places: Any
    count: Any  # of the slots
    choices: Any  # of a token
    experts: Any


def host_function(spec: RouteSpec) -> tuple[Callable, tuple]:
    @cute.jit
    def launch(given: Routing, stream: CUstream) -> None:
        route_kernel.set_name_prefix("cutegemm_route")
        route_kernel(spec, given).launch(
            grid=(given.experts + 1, 1, 1), block=(WARPS * WARP, 1, 1), stream=stream, use_pdl=True
        )

    return launch, (Routing(*(Int64(0) for _ in range(5)), *(Int32(0) for _ in range(3))),)


@cute.kernel
def route_kernel(spec: cutlass.Constexpr[RouteSpec], given: Routing) -> None:
    expert, warp, lane = cute.arch.block_idx()[0], cute.arch.warp_idx(), cute.arch.lane_idx()
    sCounts = SmemAllocator().allocate_tensor(Int32, cute.make_layout((WARPS, 2)))
    share = ceil_div(given.count, WARPS * BATCH) * BATCH
    first, end = warp * share, cutlass.min((warp + 1) * share, given.count)
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()  # the kernel before may still write the indices

    earlier, own = Int32(0), Int32(0)
    for start in cutlass.range(first, end, BATCH, unroll=1):
        chosen = _load(spec, given, start + lane)
        earlier += sum(Int32(each < expert) for each in chosen)
        own += sum(Int32(each == expert) for each in chosen)
    earlier, own = (cute.arch.warp_redux_sync(x, "add") for x in (earlier, own))
    if lane == 0:
        sCounts[warp, 0], sCounts[warp, 1] = earlier, own
    cute.arch.barrier()  # no warp reads the counts before all are written

    row = sum(sCounts[i, 0] + sCounts[i, 1] * Int32(i < warp) for i in range(WARPS))
    if (warp == WARPS - 1) & (lane == 0) & (expert < given.experts):
        at(given.ends, Int32, expert)[0] = row + own
    for start in cutlass.range(first, end, BATCH, unroll=1):
        chosen = _load(spec, given, start + lane)
        for i in cutlass.range_constexpr(IN_FLIGHT):
            voters = cute.arch.vote_ballot_sync(chosen[i] == expert)
            if chosen[i] == expert:
                _place(
                    given, start + i * WARP + lane, row + cute.arch.popc(voters & (1 << lane) - 1)
                )
            row += cute.arch.popc(voters)


def _load(spec: RouteSpec, given: Routing, first: Int32) -> list[Int32]:
    """Return some slots' experts: `experts` for one that names none, and more past the end."""
    found = []
    for slot in (first + i * WARP for i in range(IN_FLIGHT)):
        dtype = Int64 if spec.index_bytes == 8 else Int32
        index = at(given.indices, dtype, cutlass.min(slot, given.count - 1))[0]
        is_expert = (index >= 0) & (index < given.experts)
        expert = Int32(cutlass.select_(is_expert, Int32(index), given.experts))
        found.append(Int32(cutlass.select_(slot < given.count, expert, given.experts + 1)))
    return found


def _place(given: Routing, slot: Int32, row: Int32) -> None:
    at(given.slots, Int32, row)[0] = slot
    at(given.tokens, Int32, row)[0] = Int32(Uint32(slot) // Uint32(given.choices))
    at(given.places, Int32, slot)[0] = row
