"""Exercise 08: design the barriers of a 2 × 2 cluster, which multicasts both A and B.

A block's rank is row + 2 × column. The two blocks of a row share a tile of A (16,384 bytes), the
two of a column share a tile of B (32,768 bytes), and each fetches half of either. Every block has
two cooperating consumers. Fill in the four gaps, then run this file: it plays your protocol under
many random interleavings, and needs no GPU.
"""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass


def masks(rank: int) -> tuple[int, int]:
    """The multicast masks of this block's loads of A and of B. Bit r stands for block r."""
    return lab.todo()


def expected_bytes() -> int:
    """What a producer tells its own `full` barrier to expect, each step."""
    return lab.todo()


def release_to(rank: int) -> set[int]:
    """The blocks on whose `empty` barriers a consumer warp of this block arrives. Keep it small."""
    return lab.todo()


def empty_count() -> int:
    """The number of arrivals that every `empty` barrier is initialised with."""
    return lab.todo()


RANKS, WARPS, STAGES, STEPS = range(4), range(8), 2, 6
HALF_BYTES = {"A": 8192, "B": 16384}

Until = Callable[[], bool]  # an agent yields the condition on which it may go on


@dataclass
class Barrier:
    """An mbarrier: a phase ends when every arrival and every expected byte has come."""

    count: int
    arrived: int = 0
    bytes_due: int = 0
    phase: int = 0

    def update(self, arrivals: int, bytes_due: int = 0) -> None:
        self.arrived += arrivals
        self.bytes_due += bytes_due
        if self.arrived == self.count and self.bytes_due == 0:
            self.arrived, self.phase = 0, self.phase + 1

    def wait(self, parity: int) -> Until:
        return lambda: self.phase % 2 != parity


class Cluster:
    """The kernel's main loop, with each producer, consumer warp and TMA write as an agent."""

    def __init__(self) -> None:
        self.full = [[Barrier(1) for _ in range(STAGES)] for _ in RANKS]
        self.empty = [[Barrier(empty_count()) for _ in range(STAGES)] for _ in RANKS]
        self.landed: set[tuple[int, int, str, int]] = set()  # (block, step, operand, fetched by)
        self.steps_read = [[0 for _ in WARPS] for _ in RANKS]
        agents = [self.produce(rank) for rank in RANKS]
        agents += [self.consume(rank, warp) for rank in RANKS for warp in WARPS]
        self.waiting: dict[Iterator[Until], Until] = dict.fromkeys(agents, lambda: True)

    def produce(self, rank: int) -> Iterator[Until]:
        for step in range(STEPS):
            yield self.empty[rank][step % STAGES].wait((step // STAGES + 1) % 2)
            self.full[rank][step % STAGES].update(1, expected_bytes())
            for operand, mask in zip("AB", masks(rank), strict=True):
                for block in (block for block in RANKS if mask >> block & 1):
                    self.waiting[self.write(block, step, operand, rank)] = lambda: True

    def write(self, block: int, step: int, operand: str, source: int) -> Iterator[Until]:
        yield lambda: True
        lab.expect(
            source in sharers(block, operand),
            f"block {source} sends its {operand} to block {block}, which needs a different tile.",
        )
        lab.expect(
            min(self.steps_read[block]) > step - STAGES,
            f"block {source} overwrote a stage that block {block} was still reading. "
            "Whom must a producer hear from, and how many arrivals does that make?",
        )
        self.landed.add((block, step, operand, source))
        self.full[block][step % STAGES].update(0, -HALF_BYTES[operand])

    def consume(self, rank: int, warp: int) -> Iterator[Until]:
        for step in range(STEPS):
            yield self.full[rank][step % STAGES].wait(step // STAGES % 2)
            needed = {(rank, step, x, source) for x in "AB" for source in sharers(rank, x)}
            lab.expect(
                needed <= self.landed, f"block {rank} read a stage before it had all landed."
            )
            yield lambda: True
            self.steps_read[rank][warp] += 1
            for block in release_to(rank):
                self.empty[block][step % STAGES].update(1)

    def run(self, chance: random.Random) -> None:
        pace: dict[Iterator[Until], float] = {}  # some agents are far slower than others
        while self.waiting:
            ready = [agent for agent, until in self.waiting.items() if until()]
            if not ready:
                fed = all(steps > 0 for block in self.steps_read for steps in block)
                starved = "`empty` barrier's arrivals" if fed else "`full` barrier's bytes"
                lab.expect(False, f"the cluster hangs. Count one {starved}.")
            weights = [pace.setdefault(agent, 100 ** chance.random()) for agent in ready]
            (agent,) = chance.choices(ready, weights)
            if (until := next(agent, None)) is None:
                del self.waiting[agent]
            else:
                self.waiting[agent] = until


def sharers(rank: int, operand: str) -> list[int]:
    """The blocks that use the same tile of an operand as block `rank`."""
    column, row = divmod(rank, 2)
    return [r for r in RANKS if (r % 2 == row if operand == "A" else r // 2 == column)]


def check() -> None:
    for rank in RANKS:
        lab.expect(all(0 < mask < 16 for mask in masks(rank)), "a mask has four bits, not all 0.")
        lab.expect(set(release_to(rank)) <= set(RANKS), "the ranks are 0, 1, 2 and 3.")
    for seed in range(50):
        Cluster().run(random.Random(seed))
    lab.expect(
        all(len(release_to(rank)) < len(RANKS) for rank in RANKS),
        "that is safe, but one of the four blocks never writes to this one, and need not wait.",
    )


if __name__ == "__main__":
    lab.exercise(check)
