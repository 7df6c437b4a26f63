"""TMA: `cp.async.bulk`, of a tensor's box or of plain bytes, to and from shared memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cutegemm.emulator import tensor_map
from cutegemm.emulator.block import Block
from cutegemm.emulator.clocks import IN_FLIGHT
from cutegemm.emulator.decoder import Decoder, Operation, Refused, handles, items
from cutegemm.emulator.faults import Kind
from cutegemm.emulator.formats import round_to_tf32
from cutegemm.emulator.instructions.mbarriers import find_barrier
from cutegemm.emulator.lanes import Array, Lanes, lanes_of, side_by_side
from cutegemm.emulator.mbarrier import Landing, Mbarrier
from cutegemm.emulator.shared_memory import START
from cutegemm.emulator.spaces import SHARED, by_block, by_space
from cutegemm.emulator.tensor_map import UNIT, TensorMap
from cutegemm.emulator.warp import Warp

BOX_ALIGNMENT = 128  # in shared memory
STORE_ADVICE = "Its thread must commit it, and then run a cp.async.bulk.wait_group that covers it."


class Units(NamedTuple):
    """A copy, 16 bytes at a time."""

    addresses: Array  # in global memory
    sizes: Array  # how many of the 16 lie inside the tensor
    offsets: Array  # in shared memory
    swizzle: int | None
    tf32: bool = False


Cutter = Callable[[Warp, Array, int], Units]  # from a warp, one lane, and a start in shared memory


@handles("cp.async.bulk")
def copy(d: Decoder) -> Operation:
    boxed, loads = d.take("tensor"), d.need("global", SHARED)
    if (other := d.need("global", SHARED)) != "global" and loads != "global":
        raise Refused("both ends in shared memory")
    d.ignore("[1-5]d", "tile", "L2::cache_hint", "bulk_group", "mbarrier::complete_tx::bytes")
    shared, place = d.operands[:2] if loads != "global" else reversed(d.operands[:2])
    rest = d.operands[2 if boxed else 3 :]
    offsets = items(rest.pop(1)) if loads != "global" and d.take("im2col") else []
    cut = _box(d, place, offsets) if boxed else _bytes(d, place, d.operands[2])
    if loads == "global":
        return _store(d, other, shared, cut)
    return _load(d, loads, shared, cut, rest)


def _box(d: Decoder, place: str, offsets: list[str]) -> Cutter:
    """A load in im2col mode has `offsets`."""
    handle, coordinates = items(place)
    address, readers = d.address(handle), [d.reader(each, "s32") for each in items(coordinates)]
    shifts = [d.reader(each, "u16") for each in offsets]

    def cut(warp: Warp, lane: Array, start: int) -> Units:
        found = _tensor_map(warp, address(warp)[lane], lane)
        corner = [int(read(warp)[lane[0]]) for read in readers]
        if len(corner) != len(found.extents):
            what = f"{len(corner)} coordinates for a tensor map of rank {len(found.extents)}"
            raise warp.fault(Kind.ILLEGAL, what, lane)
        if bool(offsets) != bool(found.walk):
            why = "Both must be in im2col mode, or neither."
            raise warp.fault(Kind.ILLEGAL, "a copy with a tensor map of another mode", lane, why)
        if offsets and not found.starts_on_walk(corner):
            why = "It must start in the bounding box, a whole number of steps from its corner."
            raise warp.fault(Kind.ILLEGAL, f"an im2col load at {tuple(corner)}", lane, why)
        if corner[0] * found.item_bytes % UNIT:
            why = "In its innermost mode a box must start on a multiple of 16 bytes."
            raise warp.fault(Kind.MISALIGNED, f"a TMA box at {tuple(corner)}", lane, why)
        if start % BOX_ALIGNMENT:
            what = f"a TMA box at byte {start - START:,} of shared memory"
            raise warp.fault(
                Kind.MISALIGNED, what, lane, f"It needs a multiple of {BOX_ALIGNMENT}."
            )
        shift = [int(read(warp)[lane[0]]) for read in shifts]
        return Units(*found.units(corner, start, shift), found.swizzle, found.tf32)

    return cut


def _tensor_map(warp: Warp, address: Array, lane: Array) -> TensorMap:
    ((space, (at,), _),) = by_space(None, address)
    if space == "param":
        data = warp.cluster.grid.launch.parameters[at : at + tensor_map.SIZE]
    elif space == "global":
        units = at + np.arange(0, tensor_map.SIZE, UNIT)
        lanes = lane.repeat(len(units))
        data = warp.cluster.memory.read(warp, "tensor map", units, UNIT, lanes).tobytes()
    else:
        why = "TMA cannot read it there: make the kernel's parameter __grid_constant__."
        raise warp.fault(Kind.ILLEGAL, f"a tensor map in {space} memory", lane, why)
    if len(data) < tensor_map.SIZE or (found := TensorMap.unpack(data)) is None:
        why = "A map must have no interleave, zeros outside and, unless it is im2col's, no steps."
        raise warp.fault(Kind.UNSUPPORTED, "this tensor map, if it is one", lane, why)
    if objection := found.objection():
        raise warp.fault(Kind.ILLEGAL, "a tensor map", lane, f"It is not valid: {objection}.")
    return found


def _bytes(d: Decoder, place: str, size: str) -> Cutter:
    address, read = d.address(place), d.reader(size, "u32")

    def cut(warp: Warp, lane: Array, start: int) -> Units:
        if (count := int(read(warp)[lane[0]])) % UNIT:
            why = "Its size must be a multiple of 16."
            raise warp.fault(Kind.MISALIGNED, f"a bulk copy of {count} bytes", lane, why)
        steps = np.arange(0, count, UNIT)
        return Units(address(warp)[lane] + steps, np.full(len(steps), UNIT), start + steps, None)

    return cut


def _load(d: Decoder, space: str, shared: str, cut: Cutter, rest: list[str]) -> Operation:
    target, barrier_address = d.address(shared), d.address(rest[0])
    receivers = d.reader(rest[1], "b16") if d.take("multicast::cluster") else None

    def run(warp: Warp, lanes: Lanes) -> None:
        cluster = warp.cluster
        for lane in lanes.numbers[:, None]:
            ((block, (start,), _),) = by_block(warp, space, target(warp)[lane], lane)
            ((_, (barrier,), _),) = by_block(warp, space, barrier_address(warp)[lane], lane)
            units, blocks = cut(warp, lane, int(start)), [block]
            if not len(units.sizes):
                continue
            if receivers is not None:
                if (mask := int(receivers(warp)[lane[0]])) >> len(cluster.blocks):
                    why = f"The cluster's last block has rank {len(cluster.blocks) - 1}."
                    raise warp.fault(Kind.OUT_OF_BOUNDS, f"a multicast to {mask:#b}", lane, why)
                blocks = [cluster.blocks[rank] for rank in lanes_of(mask).numbers]
            who = lane.repeat(len(units.sizes))
            data = cluster.memory.read(warp, "TMA load", units.addresses, UNIT, who, units.sizes)
            if units.tf32:
                data = round_to_tf32(data.view(np.float32)).view(np.uint8)
            for block in blocks:
                found = find_barrier(warp, block, int(barrier), lane, brief=False)
                marks = {"proxy": True, "swizzle": units.swizzle}
                _start_load(warp, who, block, found, units.offsets, data, "TMA load", **marks)
                cluster.counts.tma_load_bytes += data.size

    return run


@handles("st.async")
def store_async(d: Decoder) -> Operation:
    """A store to a block of the cluster. It lands as a TMA load does, and is a release."""
    space, type = d.take(SHARED), d.type()
    d.ignore("weak", "v[24]", "mbarrier::complete_tx::bytes")
    target, barrier_address = d.address(d.operands[0]), d.address(d.operands[2])
    readers = [d.reader(each, type) for each in items(d.operands[1])]

    def run(warp: Warp, lanes: Lanes) -> None:
        data = side_by_side([read(warp) for read in readers]).view(np.uint8)
        for lane in lanes.numbers[:, None]:
            ((block, offsets, _),) = by_block(warp, space, target(warp)[lane], lane)
            ((_, (barrier,), _),) = by_block(warp, space, barrier_address(warp)[lane], lane)
            found = find_barrier(warp, block, int(barrier), lane, brief=False)
            warp.knowledge.publish(found.clock, lanes_of(1 << int(lane[0])))
            _start_load(warp, lane, block, found, offsets, data[lane], "st.async")

    return run


def _start_load(
    warp: Warp,
    who: Array,
    block: Block,
    barrier: Mbarrier,
    offsets: Array,
    data: Array,
    what: str,
    **marks: Any,
) -> None:
    phase = barrier.phase

    def advice() -> str:
        if barrier.phase > phase and landing in barrier.in_flight:
            return f"Phase {phase} of {barrier.name} ended without it: too few bytes were expected."
        return (
            f"It lands in phase {phase} (parity {phase % 2}) of {barrier.name}, and these threads "
            "have not waited for that phase."
        )

    site = warp.cluster.log.add(warp, what, IN_FLIGHT, agent=barrier.agent, advice=advice, **marks)
    block.shared.write(site, offsets, data, who)
    landing = Landing(site, functools.partial(barrier.deliver, site, data.size))
    barrier.in_flight.append(landing)


def _store(d: Decoder, space: str, shared: str, cut: Cutter) -> Operation:
    """At a row's end the hardware drops only whole units of 16 bytes, and so does this."""
    source = d.address(shared)

    def run(warp: Warp, lanes: Lanes) -> None:
        cluster = warp.cluster
        site = cluster.log.add(
            warp, "TMA store", IN_FLIGHT, proxy=True, advice=lambda: STORE_ADVICE
        )
        done = set()  # the DSL has every lane of a warp ask for the same store
        for lane in lanes.numbers[:, None]:
            ((block, (start,), _),) = by_block(warp, space, source(warp)[lane], lane)
            addresses, sizes, offsets, *_ = cut(warp, lane, int(start))
            if sizes.any() and (key := (start, addresses.tobytes())) not in done:
                done.add(key)
                who = lane.repeat(np.count_nonzero(sizes))
                data = block.shared.read(site, offsets[sizes > 0], UNIT, who)
                cluster.memory.write(warp, "TMA store", addresses[sizes > 0], data, who)
        warp.bulk_stores.add(site, lanes)

    return run


@handles("cp.async.bulk.commit_group")
def commit(d: Decoder) -> Operation:
    return lambda warp, lanes: warp.bulk_stores.commit(lanes)


@handles("cp.async.bulk.wait_group")
def wait(d: Decoder) -> Operation:
    d.ignore("read")
    return lambda warp, lanes: warp.bulk_stores.wait(lanes, int(d.operands[0], 0))
