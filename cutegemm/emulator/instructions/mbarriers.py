"""The `mbarrier` instructions."""

from collections.abc import Iterator

import numpy as np

from cutegemm.emulator.block import Block
from cutegemm.emulator.decoder import Decoder, Operation, Wait, handles
from cutegemm.emulator.faults import Kind
from cutegemm.emulator.lanes import WARP, Array, Lanes, bits_of, lanes_of
from cutegemm.emulator.mbarrier import Mbarrier
from cutegemm.emulator.shared_memory import START
from cutegemm.emulator.spaces import SHARED, by_block
from cutegemm.emulator.warp import Warp

MAX_COUNT = 2**20 - 1


def find_barrier(
    warp: Warp, block: Block, offset: int, lanes: Array, brief: bool = True
) -> Mbarrier:
    """The barrier that some lanes name, whose initialisation they must know of."""
    block.visit(warp, "use of an mbarrier", lanes, brief)
    barrier = block.mbarriers.get(offset)
    if barrier is None:
        what = f"use of an mbarrier at byte {offset - START:,} of {block.name}"
        why = "Nothing has initialised it, or no barrier orders its mbarrier.init before this."
        raise warp.fault(Kind.RACE, what, lanes, why)
    site, lane, time = barrier.made_by
    if not warp.knowledge.has_heard(site.warp.knowledge.agents[lane], time):
        why = f"It conflicts with {site.describe(np.array([lane]))}\n  No barrier orders the two."
        raise warp.fault(Kind.RACE, f"use of {barrier.name}", lanes, why)
    return barrier


def named_barriers(
    warp: Warp, space: str | None, addresses: Array, lanes: Lanes
) -> Iterator[tuple[Mbarrier, Lanes]]:
    """Each barrier at the lanes' addresses, with the lanes that name it."""
    for address in dict.fromkeys(addresses[lanes.numbers].tolist()):
        some = lanes_of(lanes.bits & bits_of(addresses == address))
        ((block, offsets, _),) = by_block(warp, space, np.array([address]), some.numbers[:1])
        yield find_barrier(warp, block, int(offsets[0]), some.numbers), some


def _space(d: Decoder) -> str | None:
    d.ignore("b64", "cta", "cluster", "acquire", "release")
    return d.take(SHARED)


@handles("mbarrier.init", "mbarrier.inval")
def initialise(d: Decoder) -> Operation:
    space, address = _space(d), d.address(d.operands[0])
    read = d.reader(d.operands[1], "u32") if d.name == "mbarrier.init" else None

    def run(warp: Warp, lanes: Lanes) -> None:
        for lane in lanes.numbers[:, None]:
            ((block, offsets, _),) = by_block(warp, space, address(warp)[lane], lane)
            block.shared.check_range(warp, "an mbarrier", offsets, 8, lane)
            block.mbarriers.pop(offset := int(offsets[0]), None)
            if read is not None:
                if not 0 < (count := int(read(warp)[lane[0]])) <= MAX_COUNT:
                    raise warp.fault(Kind.ILLEGAL, f"an mbarrier with a count of {count}", lane)
                name = f"the mbarrier at byte {offset - START:,} of {block.name}"
                agent = warp.cluster.new_agents(1)
                block.mbarriers[offset] = Mbarrier(name, count, agent, warp, int(lane[0]))

    return run


@handles("mbarrier.arrive", "mbarrier.expect_tx")
def arrive(d: Decoder) -> Operation:
    """The number is bytes to expect with `expect_tx`, and otherwise how many arrivals this is."""
    arrives = d.name == "mbarrier.arrive"
    expects, relaxed, space = d.take("expect_tx") or not arrives, d.take("relaxed"), _space(d)
    state, place, number, *_ = (*["_"] * (not arrives), *d.operands, "1")
    write, address, read = d.writer(state, "b64"), d.address(place), d.reader(number, "u32")

    def run(warp: Warp, lanes: Lanes) -> None:
        numbers = read(warp).tolist()
        for barrier, some in named_barriers(warp, space, address(warp), lanes):
            write(warp, some, np.full(WARP, barrier.phase, np.uint64))
            if arrives:
                warp.knowledge.publish(barrier.clock, some, release=warp.fenced or not relaxed)
            for lane in some.numbers:
                if expects:
                    barrier.expect(warp, numbers[lane])
                if arrives:
                    barrier.arrive(warp, 1 if expects else numbers[lane])

    return run


@handles("mbarrier.try_wait", "mbarrier.test_wait")
def poll(d: Decoder) -> Operation:
    """A poll fails at once the first time. Repeated, it is a loop, and sleeps until it can pass."""
    type, space = "u32" if d.take("parity") else "u64", _space(d)
    write, address = d.writer(d.operands[0], "pred"), d.address(d.operands[1])
    read = d.reader(d.operands[2], type)

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        parities = read(warp) % 2
        polls = [
            (barrier, parity, lanes_of(bits))
            for barrier, some in named_barriers(warp, space, address(warp), lanes)
            for parity in (0, 1)
            if (bits := some.bits & bits_of(parities == parity))
        ]

        def any_passes() -> bool:
            passed = 0
            for barrier, parity, some in polls:
                if barrier.phase % 2 != parity:
                    warp.knowledge.learn(barrier.completed, some)
                    barrier.seen, passed = barrier.phase, passed | some.bits
            write(warp, lanes, lanes_of(passed).mask)
            if passed:
                warp.failures = 0
            else:
                warp.cluster.awaited.update((barrier, None) for barrier, _, _ in polls)
            return bool(passed)

        if any_passes():
            return None
        warp.failures += 1
        barrier, parity, _ = polls[0]
        failure = (d.position, barrier, barrier.phase)
        if warp.failed_polls.get(lanes.bits) != failure:
            warp.failed_polls[lanes.bits] = failure
            return None
        return Wait(
            any_passes,
            lambda: f"for a phase of parity {parity} to end on {barrier.name}: {barrier.state()}",
        )

    return run
