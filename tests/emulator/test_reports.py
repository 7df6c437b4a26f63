"""Each kind of report on a few lines of PTX, beside the nearest lines that must draw none."""

import re

import numpy as np
import pytest
import torch
from snippets import emulated, module

from cutegemm import emulator
from cutegemm.emulator import Fault, Kind

MINE = "mad.lo.u32 %r0, %t, 4, %s; st.shared.b32 [%r0], %t;"
READ = "xor.b32 %r1, %t, {}; mad.lo.u32 %r1, %r1, 4, %s; ld.shared.b32 %d0, [%r1];"
FIRST = "setp.eq.u32 %p0, %t, 0;"
INIT = FIRST + "@%p0 mbarrier.init.shared.b64 [%s+2048], {}; bar.sync 0;"
WAIT = "{{ W: mbarrier.try_wait.parity.shared.b64 %p1, [%s+2048], {}; @!%p1 bra W; }}"
ARRIVE = "mbarrier.arrive.shared.b64 _, [%s+2048];"
BULK = (
    "@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%s+2048], 32; @%p0 cp.async.bulk.shared::cluster"
    ".global.mbarrier::complete_tx::bytes [%s], [%in], 32, [%s+2048];"
)
COPY = "mad.lo.u32 %r0, %t, 4, %s; cp.async.ca.shared.global [%r0], [%in], 4;"
CLUSTER = "barrier.cluster.arrive{}; barrier.cluster.wait;"
REMOTE = (
    "mov.u32 %r2, %cluster_ctarank; xor.b32 %r2, %r2, 1; mapa.shared::cluster.u32 %r1, %r0, %r2;"
    "ld.shared::cluster.b32 %d0, [%r1];"
)

# The kernel, with "?" where the two differ: what is wrong there, what is right, and the report.
PAIRS = {
    "warps": (MINE + "?" + READ.format(32), "bar.warp.sync -1;", "bar.sync 0;", "^Race: store"),
    "lanes": (MINE + "?" + READ.format(1), "", "bar.warp.sync -1;", "^Race: load.*threads 0-31"),
    "lanes that meet apart": (
        MINE
        + "setp.lt.u32 %p0, %t, 9; @%p0 bra A; ? bra E; A: bar.warp.sync -1; E:"
        + READ.format(31),
        "bar.sync 0;",
        "bar.warp.sync -1;",
        "^Hang.*waiting for lanes 0-8 of the same warp",
    ),
    "two values in one store": ("st.shared.b32 [%s], ?;", "%t", "5", "^Race.*different values"),
    "bytes side by side": (
        "shr.u32 %r0, %t, 5; mad.lo.u32 %r1, %r0, ?, %s; st.shared.b8 [%r1], %r0;",
        "0",
        "1",
        "^Race: store at byte 0.*threads 32-63.*the store by thread 31",
    ),
    "arrive is no wait": (
        MINE
        + "setp.lt.u32 %p0, %t, 32; @!%p0 bar.? 1, 64; @%p0 bar.arrive 1, 64; @%p0 bra E;"
        + READ.format(32)
        + "E:",
        "arrive",
        "sync",
        "^Race: load",
    ),
    "a barrier's count": ("bar.sync 1, ?;", "96", "64", "^Hang.*64 of 96 threads have arrived"),
    "two barriers": (
        "shr.u32 %r0, %t, ?; bar.sync %r0;",
        "5",
        "6",
        "^Hang.*threads 0-31: waiting at barrier 0, for warp 1.*at barrier 1, for warp 0",
    ),
    "an unwritten word": (
        "ld.shared.b32 ?, [%s+64];",
        "%d0",
        "%r0",
        "^Read of unwritten shared memory: load at byte 64",
    ),
    "shared bounds": ("st.shared.b32 [%s+?], 1;", "4096", "4092", "^Out of bounds.*4,096 bytes"),
    "before shared memory": ("st.shared.b32 [%s+?], 1;", "-4", "0", "^Out of bounds.*byte -4"),
    "shared alignment": ("st.shared.v2.b32 [%s+?], {1, 1};", "4", "8", "^Misaligned.*of 8"),
    "global bounds": (
        "ld.global.b32 %d0, [%in+?];",
        "32",
        "28",
        r"^Out of bounds: load at byte 4,096 of input, .* by thread 63 of block \(1, 0, 0\)",
    ),
    "a null pointer": ("mov.u64 %w0, ?; ld.b32 %d0, [%w0];", "0", "%in", "0x0, which is in no"),
    "global alignment": ("ld.global.b32 %d0, [%in+?];", "2", "4", "^Misaligned.*byte 2 of input"),
    "two blocks": (
        "ld.param.u64 %w0, [input]; mov.u32 %r0, ?; st.global.b32 [%w0+28], %r0;",
        "%ctaid.x; bar.sync 0",
        "0",
        r"^Race: .* of input.*a write by block \(0, 0, 0\)",
    ),
    "an uncommitted copy": (
        COPY + "? cp.async.wait_group 0; ld.shared.b32 %d0, [%r0];",
        "",
        "cp.async.commit_group;",
        "^Missing wait: load.*cp.async.wait_group",
    ),
    "copies that arrive": (
        INIT.format(64) + COPY + "?" + WAIT.format(0) + READ.format(32),
        ARRIVE,
        "cp.async.mbarrier.arrive.noinc.shared.b64 [%s+2048];",
        "^Missing wait: load.*the cp.async",
    ),
    "an mbarrier's count": (
        INIT.format("?") + ARRIVE + WAIT.format(0),
        "65",
        "64",
        r"^Hang.*threads 0-63: waiting.*phase 0 \(parity 0\) it has had 64 of 65 arrivals",
    ),
    "an mbarrier's parity": (
        INIT.format(1)
        + BULK
        + "bar.sync 0;"
        + WAIT.format("?")
        + "ld.shared.b32 %d0, [%s];"
        + WAIT.format(0),
        "1",
        "0",
        "^Missing wait: load.*the TMA load",
    ),
    "a phase that nobody waits for": (
        INIT.format(64) + ARRIVE + "? bar.sync 0;" + ARRIVE,
        "",
        WAIT.format(0),
        "^Missing wait: arrival on the mbarrier.*No wait has seen phase 0 end",
    ),
    "an exit with a load in flight": (
        INIT.format(1) + BULK + "?",
        "mbarrier.try_wait.parity.shared.b64 %p1, [%s+2048], 0;",
        WAIT.format(0),
        "^Early exit.*the TMA load",
    ),
    "an mbarrier's initialisation": (
        FIRST + "@%p0 mbarrier.init.shared.b64 [%s+2048], 64; ?" + ARRIVE,
        "",
        "bar.sync 0;",
        "^Race: use of the mbarrier.*the mbarrier.init by thread 0",
    ),
    "a loop": (
        "L: add.u32 %d0, %d0, 2; setp.ne.u32 %p0, %d0, ?; @%p0 bra L;",
        "7",
        "8",
        "^Hang: there is no end after 20,000 instructions.*running",
    ),
    "an instruction": ("?", "atom.shared.add.u32 %d0, [%s], 1;", "", "^Not emulated.*atom.shared"),
    "a modifier": ("add.?s32 %d0, %a0, 1;", "sat.", "", r"^Not emulated.*add.sat.s32 with \.sat"),
    "an operand": ("mov.u32 %d0, ?;", "%clock", "%warpid", "^Not emulated.*the operand %clock"),
    "a trap": ("setp.eq.u32 %p0, %t, ?; @%p0 trap;", "5", "64", "^Illegal.*trap, by thread 5 of"),
}
IN_A_CLUSTER = {
    "a relaxed arrival": (
        MINE + CLUSTER.format("?") + REMOTE + CLUSTER.format(".relaxed"),
        ".relaxed",
        ".release",
        "^Race: load.*Only a relaxed arrival",
    ),
    "a fence before it": (
        MINE + "?" + CLUSTER.format(".relaxed") + REMOTE + CLUSTER.format(""),
        "",
        "fence.acq_rel.cluster;",
        "^Race: load",
    ),
    "an early exit": (
        MINE + CLUSTER.format("") + REMOTE + "?",
        "",
        CLUSTER.format(".relaxed"),
        "^Early exit",
    ),
}


@pytest.mark.parametrize("name", [*PAIRS, *IN_A_CLUSTER])
def test_the_fault_is_reported_and_its_repair_is_not(name):
    kernel, wrong, right, report = (PAIRS | IN_A_CLUSTER)[name]
    launch = {"block": 64, "grid": 2, "cluster": 1 + (name in IN_A_CLUSTER), "limit": 20_000}
    emulated(kernel.replace("?", right), **launch)
    with pytest.raises(Fault) as raised:
        emulated(kernel.replace("?", wrong), **launch)
    assert re.search(report, str(raised.value), re.DOTALL), raised.value


@pytest.mark.parametrize(
    ("launch", "report"),
    [
        ({"block": 1056}, "at most 1024"),
        ({"grid": 3, "cluster": 2}, "do not divide"),
        ({"shared_bytes": 227 * 1024}, "236,544 bytes of shared memory, of 232,448"),
        ({"grid": 0}, "is empty"),
    ],
)
def test_a_launch_that_a_gpu_would_refuse(launch, report):
    with pytest.raises(Fault, match=report) as raised:
        emulated("", **launch)
    assert raised.value.kind is Kind.BAD_LAUNCH


@pytest.mark.parametrize(
    ("text", "arguments", "error", "message"),
    [
        (module(""), [0], ValueError, "takes 2 arguments, not 1"),
        (module(""), [0, b"1234"], ValueError, "output takes 8 bytes, not 4"),
        (module(""), [0, torch.empty(4, device="meta")], ValueError, "CPU tensors"),
        ("int main() {}", [], Fault, "has no kernel"),
        (module("bra NOWHERE;"), [torch.zeros(256)] * 2, Fault, "NOWHERE, which is no label"),
    ],
    ids=["count", "size", "device", "text", "label"],
)
def test_bad_input(text, arguments, error, message):
    with pytest.raises(error, match=message):
        emulator.run_ptx(text, *arguments)


@pytest.mark.parametrize(
    ("access", "stride", "wavefronts", "conflicts"),
    [
        ("b32 [%r0], 0", 4, 1, 0),
        ("b32 [%r0], 0", 0, 1, 0),
        ("b32 [%r0], 0", 8, 2, 1),
        ("b32 [%r0], 0", 128, 32, 31),
        ("b8 [%r0], 0", 1, 1, 0),
        ("v2.b32 [%r0], {0, 0}", 8, 2, 0),
        ("v4.b32 [%r0], {0, 0, 0, 0}", 16, 4, 0),
        ("v4.b32 [%r0], {0, 0, 0, 0}", 64, 16, 12),
    ],
)
def test_bank_conflicts_by_hand(access, stride, wavefronts, conflicts):
    _, run = emulated(f"mad.lo.u32 %r0, %t, {stride}, %s; st.shared.{access};")
    stores = run.counts.shared_stores
    assert (stores.requests, stores.wavefronts, stores.conflicts) == (1, wavefronts, conflicts)


def test_lanes_that_branch_apart_make_one_request_again():
    """The side branch stands after the join, so the lowest address is not the one to run first."""
    _, run = emulated(
        "setp.lt.u32 %p0, %t, 5; @%p0 bra SIDE; JOIN: activemask.b32 %d0; bra END;"
        "SIDE: ld.global.b32 %d1, [%in]; bra JOIN; END:"
    )
    assert (run.counts.global_loads.requests, run.counts.global_loads.sectors) == (3, 32 + 32 + 5)
    assert (run.counts.global_stores.requests, run.counts.global_stores.sectors) == (2, 64)


def test_the_second_attempt_starts_from_the_same_memory():
    """An unused read of unwritten memory makes the kernel run twice. It must add only once."""
    body = "ld.shared.b32 %r0, [%s]; ld.global.b32 %d0, [%out]; add.s32 %d0, %d0, %a0;"
    out, run = emulated(body, np.full(32, 7, np.int32))
    assert (out[0] == 7).all()
    assert run.counts.global_loads.requests == 3


def test_a_copy_lands_for_a_warp_that_polls_two_barriers_in_turn():
    out, _ = emulated(
        FIRST
        + "@%p0 mbarrier.init.shared.b64 [%s+2056], 1;"
        + INIT.format(1)
        + BULK
        + "W: mbarrier.test_wait.parity.shared.b64 %p1, [%s+2056], 0; @%p1 trap;"
        + "mbarrier.test_wait.parity.shared.b64 %p1, [%s+2048], 0; @!%p1 bra W;"
        + "ld.shared.b32 %d0, [%s];",
        np.full(32, 7, np.int32),
        limit=50_000,
    )
    assert (out[0] == 7).all()
