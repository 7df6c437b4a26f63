"""How a kernel cuts up the work, and the threads and registers that this takes."""

import math
from dataclasses import dataclass, fields
from typing import Literal, NamedTuple

from cutegemm.kernels.parts.hardware import SM_REGISTERS, WARPGROUP, WGMMA_ROWS
from cutegemm.runtime.device import MAX_CLUSTER

PRODUCER_REGISTERS = 24  # the least that setmaxnreg allows


class Budget(NamedTuple):
    threads: int
    registers: int  # of a consumer's thread
    moves_registers: bool  # from the producers, which then take a whole warpgroup


@dataclass(frozen=True)
class KernelConfig:
    """How a kernel cuts up the work.

    Cooperative consumers each take some rows of every tile; ping-pong consumers take whole tiles
    in turn. The blocks of a `cluster_m` × `cluster_n` cluster share their loads by multicast;
    that shape is given at launch, so configurations that differ only in it share one kernel.
    `split` says where the blocks that share one tile's K add up their sums: in their cluster's
    shared memory, or (stream-K) in a workspace in global memory.

    With a `narrowest`, the tile's width is given at launch too. `tile_n` is then the widest, and
    `stages` the fewest: a narrower tile leaves room for more.
    """

    tile_m: int
    tile_n: int
    stages: int
    tile_k: int = 64
    consumers: int = 2
    pingpong: bool = False
    cluster_m: int = 1
    cluster_n: int = 1
    split: Literal["none", "cluster", "stream"] = "none"
    blocks_per_sm: int = 1
    thread_loads: bool = False
    narrowest: int = 0

    def __post_init__(self) -> None:
        rules = {
            "every count is an int": all(
                type(getattr(self, field.name)) is field.type
                for field in fields(self)
                if field.type in (int, bool)
            ),
            "there are 1 to 3 consumers": 1 <= self.consumers <= 3,
            "an SM holds 1 to 4 blocks": 1 <= self.blocks_per_sm <= 4,
            "the pipeline has at least 2 stages": self.stages >= 2,
            "tile_k is 32, 64, 128 or 256": self.tile_k in (32, 64, 128, 256),
            "tile_m is 64, 128, 192 or 256": self.tile_m in (64, 128, 192, 256),
            "tile_n is a multiple of 16, up to 256": self.tile_n in range(16, 257, 16),
            "a cluster's sides are 1, 2 or 4": {self.cluster_m, self.cluster_n} <= {1, 2, 4},
            "a cluster has at most 8 blocks": self.multicast <= MAX_CLUSTER,
            "split is none, cluster or stream": self.split in ("none", "cluster", "stream"),
            "ping-pong has two consumers and no split": not self.pingpong
            or (self.consumers == 2 and self.split == "none"),
            "threads load only for one consumer, with no multicast": not self.thread_loads
            or self.consumers == self.multicast == 1,
            "a cluster either splits K or multicasts": self.split != "cluster"
            or self.multicast == 1,
            "narrowest is a multiple of 8, under tile_n": self.narrowest
            in range(0, self.tile_n, 8),
            "a tile of many widths is at most 64, 128, 192 or 256 wide, and can be multicast": (
                not self.narrowest or (self.tile_n % 64 == 0 and self.can_multicast)
            ),
        }
        if all(rules.values()):
            rules = {
                "a consumer's rows are a multiple of 64": self.tile_m % (self.team * WGMMA_ROWS)
                == 0,
                "the accumulators leave a thread 32 registers": self.accumulators + 32
                <= self.budget().registers,
            }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"{self!r} breaks the rule that {rule}")

    def __str__(self) -> str:
        widths = f"({self.narrowest} to {self.tile_n})" if self.narrowest else self.tile_n
        return self.describe(widths, self.stages)

    def describe(self, width: int | str, stages: int) -> str:
        words = [f"{self.tile_m}×{width}×{self.tile_k}"]
        words.append(
            "ping-pong" if self.pingpong else "cooperative" if self.team > 1 else "one consumer"
        )
        words.append(f"{stages} stages")
        if self.multicast > 1:
            words.append(f"cluster {self.cluster_m}×{self.cluster_n}")
        if self.blocks_per_sm > 1:
            words.append(f"{self.blocks_per_sm} blocks an SM")
        if self.thread_loads:
            words.append("loads by threads")
        return ", ".join(words)

    @property
    def multicast(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def can_multicast(self) -> bool:
        return self.split != "cluster" and not self.thread_loads

    @property
    def team(self) -> int:
        """How many consumers work on one tile."""
        return 1 if self.pingpong else self.consumers

    @property
    def consumer_rows(self) -> int:
        return self.tile_m // self.team

    @property
    def accumulators(self) -> int:
        """The registers that a consumer's thread needs for them."""
        return self.consumer_rows * self.tile_n // WARPGROUP

    def budget(self, partial: int = 0, producer_warps: int = 2) -> Budget:
        """Share the registers out. `partial` counts those of the sums that wait to be promoted."""
        short = self.consumers == 3 or (self.consumers == 2 and self.accumulators + partial > 96)
        moves = short and self.blocks_per_sm == 1
        threads = self.consumers * WARPGROUP
        threads += WARPGROUP if moves or self.thread_loads else 32 * producer_warps
        # Each quarter of an SM has its own registers, and deals them to its warps in eights.
        warps = math.ceil(threads * self.blocks_per_sm / WARPGROUP)
        registers = min(SM_REGISTERS // WARPGROUP // warps, 255) // 8 * 8
        if moves:
            registers += (registers - PRODUCER_REGISTERS) // self.consumers // 8 * 8
        return Budget(threads, registers, moves)
