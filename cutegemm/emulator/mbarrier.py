"""An mbarrier: its phases, its counts of arrivals and bytes, and the copies that report to it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cutegemm.emulator.accesses import Site
from cutegemm.emulator.clocks import new_clock
from cutegemm.emulator.faults import Kind
from cutegemm.emulator.lanes import WARP, Array

if TYPE_CHECKING:
    from cutegemm.emulator.warp import Warp


class Landing(NamedTuple):
    """An asynchronous copy, and what it does to its barrier when it lands."""

    site: Site | None  # None for the arrival that follows a thread's cp.asyncs
    land: Callable[[], None]


class Mbarrier:
    def __init__(self, name: str, count: int, agent: int, warp: "Warp", lane: int) -> None:
        self.name, self.count, self.agent = name, count, agent
        self.made_by = warp.cluster.log.add(warp, "mbarrier.init"), lane, warp.knowledge.time
        self.phase = 0  # how many have completed
        self.seen = 0  # how many of those a wait has seen
        self.awaited = count  # arrivals
        self.expected_bytes = self.landed_bytes = 0
        self.announced_at = 0  # the position of the last expect_tx
        self.in_flight: list[Landing] = []
        self.clock = new_clock(warp.cluster.agents)  # of all that has arrived
        self.completed = self.clock.copy()  # the same, as of the last phase's end

    def arrive(self, warp: "Warp", count: int) -> None:
        if self.seen < self.phase:
            why = f"No wait has seen phase {self.seen} end, and one must before the next begins."
            raise warp.fault(Kind.MISSING_WAIT, f"arrival on {self.name}", why=why)
        if count > self.awaited:
            why = f"Its count is {self.count}, and {self.state()}."
            raise warp.fault(Kind.ILLEGAL, f"one arrival too many on {self.name}", why=why)
        self.awaited -= count
        self._advance()

    def expect(self, warp: "Warp", size: int) -> None:
        self.expected_bytes += size
        self.announced_at = warp.position

    def deliver(self, site: Site, size: int) -> None:
        """A TMA load lands. Whoever sees this phase end may read its data."""
        site.warp.cluster.log.times[site.first : site.first + WARP] = self.phase + 1
        self.landed_bytes += size
        self._advance()

    def gather(self, clock: Array) -> None:
        np.maximum(self.clock, clock, out=self.clock)

    def land_one_phase(self) -> bool:
        """Land copies, the oldest first, until a phase ends. Returns whether there were any."""
        phase, any_copies = self.phase, bool(self.in_flight)
        while self.in_flight and self.phase == phase:
            self.in_flight.pop(0).land()
        return any_copies

    def state(self) -> str:
        text = (
            f"in phase {self.phase} (parity {self.phase % 2}) it has had "
            f"{self.count - self.awaited} of {self.count} arrivals"
        )
        if self.expected_bytes or self.landed_bytes:
            text += f", and {self.landed_bytes:,} of {self.expected_bytes:,} expected bytes"
        return text

    def _advance(self) -> None:
        if self.awaited == 0 and self.expected_bytes == self.landed_bytes:
            self.phase += 1
            self.awaited, self.expected_bytes, self.landed_bytes = self.count, 0, 0
            self.clock[:, self.agent] = self.phase
            self.completed = self.clock.copy()
