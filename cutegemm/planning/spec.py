"""Everything that is fixed when a kernel is compiled. Sizes and strides are not."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal, NamedTuple

DType = Literal["float16", "bfloat16", "float32"]
ITEM_BYTES: dict[str, int] = {"float16": 2, "bfloat16": 2, "float32": 4}

WARPGROUP = 128
WGMMA_ROWS = 64
WARP_ROWS = 16  # a warp's part of those 64 rows
SM_REGISTERS = 65536
PRODUCER_REGISTERS = 24  # the least that setmaxnreg allows
SM_SHARED_BYTES = 228 * 1024
RESERVED_SHARED_BYTES = 1024  # what CUDA keeps of it for each block
BARRIER_BYTES = 8


class Signature(NamedTuple):
    """The types and layouts of a product `out[m, n] = sum(a[m, k] * b[n, k])`.

    A major mode is the one with stride 1. An aligned tensor has one, and TMA can address it.
    """

    dtype: DType = "bfloat16"
    out_dtype: DType = "bfloat16"
    a_major: Literal["m", "k"] = "k"
    b_major: Literal["n", "k"] = "k"
    a_aligned: bool = True
    b_aligned: bool = True
    out_major: Literal["m", "n"] = "n"
    out_aligned: bool = True
    c_dtype: DType | None = None
    c_like_out: bool = False  # aligned, with out's type and major mode
    bias_dtype: DType | None = None
    bias_along_n: bool = False  # the same for every row
    activated: bool = False

    def swapped(self) -> "Signature":
        """Of the transposed product, taking the bias to vary along one mode only."""
        return self._replace(
            a_major="k" if self.b_major == "k" else "m",
            b_major="k" if self.a_major == "k" else "n",
            a_aligned=self.b_aligned,
            b_aligned=self.a_aligned,
            out_major="m" if self.out_major == "n" else "n",
            bias_along_n=self.bias_dtype is not None and not self.bias_along_n,
        )

    @property
    def gathers(self) -> bool:
        """Whether something is added that differs from row to row."""
        return self.c_dtype is not None or (self.bias_dtype is not None and not self.bias_along_n)

    @property
    def suits_tma(self) -> bool:
        """Whether the output and c can pass through the same buffers, by TMA."""
        return (
            self.out_aligned
            and (self.c_dtype is None or self.c_like_out)
            and (self.bias_dtype is None or self.bias_along_n)
        )


@dataclass(frozen=True)
class KernelConfig:
    """How a kernel cuts up the work.

    Cooperative consumers each take some rows of every tile; ping-pong consumers take whole tiles
    in turn. The blocks of a `cluster_m` × `cluster_n` cluster share their loads by multicast.
    `split` says where the blocks that share one tile's K add up their sums: in their cluster's
    shared memory, or (stream-K) in a workspace in global memory.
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

    def __post_init__(self) -> None:
        rules = {
            "every count is an int": all(
                type(getattr(self, field.name)) is field.type
                for field in fields(self)
                if field.type in (int, bool)
            ),
            "there are 1 to 3 consumers": 1 <= self.consumers <= 3,
            "an SM holds 1 to 4 blocks": 1 <= self.blocks_per_sm <= 4,
            "the ring has at least 2 stages": self.stages >= 2,
            "tile_k is 64, 128 or 256": self.tile_k in (64, 128, 256),
            "tile_m is 64, 128, 192 or 256": self.tile_m in (64, 128, 192, 256),
            "tile_n is a multiple of 16, up to 256": self.tile_n in range(16, 257, 16),
            "a cluster's sides are 1, 2 or 4": {self.cluster_m, self.cluster_n} <= {1, 2, 4},
            "split is none, cluster or stream": self.split in ("none", "cluster", "stream"),
            "ping-pong has two consumers and no split": not self.pingpong
            or (self.consumers == 2 and self.split == "none"),
            "threads load only for one consumer, with no multicast": not self.thread_loads
            or self.consumers == self.multicast == 1,
            "a cluster either splits K or multicasts": self.split != "cluster"
            or self.multicast == 1,
        }
        if all(rules.values()):
            rules = {
                "a consumer's rows are a multiple of 64": self.tile_m % (self.team * WGMMA_ROWS)
                == 0,
                "the accumulators leave a thread 32 registers": self.accumulators + 32
                <= self.consumer_registers,
            }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"{self!r} breaks the rule that {rule}")

    def __str__(self) -> str:
        words = [f"{self.tile_m}×{self.tile_n}×{self.tile_k}"]
        words.append(
            "ping-pong" if self.pingpong else "cooperative" if self.team > 1 else "one consumer"
        )
        words.append(f"{self.stages} stages")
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
    def cluster_tile(self) -> tuple[int, int]:
        return self.tile_m * self.cluster_m, self.tile_n * self.cluster_n

    @property
    def team(self) -> int:
        """How many consumers work on one tile."""
        return 1 if self.pingpong else self.consumers

    @property
    def consumer_rows(self) -> int:
        return self.tile_m // self.team

    @property
    def accumulators(self) -> int:
        """Registers a thread."""
        return self.consumer_rows * self.tile_n // WARPGROUP

    @property
    def moves_registers(self) -> bool:
        """Whether the producers give registers to the consumers, which takes a whole warpgroup."""
        short = self.consumers == 3 or (self.consumers == 2 and self.accumulators > 96)
        return short and self.blocks_per_sm == 1

    @property
    def threads(self) -> int:
        producers = WARPGROUP if self.moves_registers or self.thread_loads else 64
        return self.consumers * WARPGROUP + producers

    @property
    def consumer_registers(self) -> int:
        """Each quarter of an SM has its own registers, and deals them to its warps in eights."""
        warps = math.ceil(self.threads * self.blocks_per_sm / WARPGROUP)
        registers = min(SM_REGISTERS // WARPGROUP // warps, 255) // 8 * 8
        if self.moves_registers:
            registers += (registers - PRODUCER_REGISTERS) // self.consumers // 8 * 8
        return registers


@dataclass(frozen=True)
class KernelSpec:
    """A configuration applied to a signature, and the shared memory that it then takes."""

    signature: Signature
    config: KernelConfig

    @cached_property
    def misfit(self) -> str | None:
        """Why the configuration cannot serve the signature, or None if it can."""
        signature, config = self.signature, self.config
        if config.split != "cluster" and signature.out_major == "m":
            return "only the cluster epilogue writes transposed tiles"
        if config.thread_loads == (signature.a_aligned and signature.b_aligned):
            return "threads load the operands that are not aligned, and only those"
        if config.tile_n // config.cluster_m % 8:
            return "a block's slice of B is not a whole number of 8-row swizzle atoms"
        if config.split == "cluster" and self.partial_bytes > config.stages * self.stage_bytes:
            return "the partial sums do not fit in the ring"
        if not self.fits_shared_memory:
            return "it needs too much shared memory"
        if self.epilogue == "strided" and config.tile_n % self.chunk_n:
            return "the strided epilogue needs a whole number of 32 columns"
        spare = config.consumer_registers - config.accumulators
        if self.epilogue == "strided" and spare < (96 if signature.gathers else 48):
            return "too few registers are left for the strided epilogue"
        return None

    @cached_property
    def epilogue(self) -> Literal["tma", "strided", "cluster"]:
        if self.config.split == "cluster":
            return "cluster"
        return "tma" if self.signature.suits_tma else "strided"

    @property
    def stage_bytes(self) -> int:
        config = self.config
        return (config.tile_m + config.tile_n) * config.tile_k * ITEM_BYTES[self.signature.dtype]

    @property
    def piece_rows(self) -> tuple[int, int]:
        """An edge tile of a, and of b, is loaded in pieces of this many rows."""
        signature, config = self.signature, self.config
        a, b = (
            math.gcd(rows, 64 if major != "k" else 32 if rows >= 128 else 16)
            for rows, major in (
                (config.tile_m, signature.a_major),
                (config.tile_n, signature.b_major),
            )
        )
        return a, b

    @property
    def partial_strides(self) -> tuple[int, int]:
        """Of a tile of float32 sums in shared memory, padded against bank conflicts."""
        if self.signature.out_major == "n":
            return self.config.tile_n + 8, 1
        return 1, self.config.tile_m + 4

    @property
    def partial_bytes(self) -> int:
        row, column = self.partial_strides
        return 4 * max(row * self.config.tile_m, column * self.config.tile_n)

    @property
    def chunk_n(self) -> int:
        """A warp stores its rows in chunks this wide: up to 128 bytes, the widest swizzle."""
        if self.epilogue == "strided":
            return 32  # a column for each lane
        widths = (32, 16) if self.signature.out_dtype == "float32" else (64, 32, 48, 16)
        return next(width for width in widths if self.config.tile_n % width == 0)

    @property
    def chunks(self) -> int:
        """A warp's chunks in one tile."""
        return self.config.consumer_rows // WGMMA_ROWS * (self.config.tile_n // self.chunk_n)

    @property
    def chunk_bytes(self) -> int:
        if self.epilogue == "strided":
            return WARP_ROWS * (self.chunk_n + 8) * 4
        return WARP_ROWS * self.chunk_n * ITEM_BYTES[self.signature.out_dtype]

    @cached_property
    def chunk_buffers(self) -> int:
        """A warp's staging buffers: as many as the ring leaves room for."""
        if self.epilogue != "tma":
            return int(self.epilogue == "strided")
        room = (self._shared_limit - self._fixed_bytes) // self._staging_bytes
        return max(1, min(room, self.chunks))

    @property
    def held_chunks(self) -> int:
        """How many of a tile's last chunks wait in registers while the next tile starts."""
        config = self.config
        if self.epilogue != "tma" or config.pingpong or self.signature.c_dtype:
            return 0
        spare = config.consumer_registers - config.accumulators - 48
        fit = spare // (self.chunk_bytes // WARPGROUP)  # 32 lanes of 4 bytes
        return max(0, min(self.chunks - self.chunk_buffers, self.chunk_buffers, fit))

    @property
    def shared_bytes(self) -> int:
        return self._fixed_bytes + self.chunk_buffers * self._staging_bytes

    @property
    def fits_shared_memory(self) -> bool:
        return self.shared_bytes <= self._shared_limit

    @property
    def _shared_limit(self) -> int:
        return SM_SHARED_BYTES // self.config.blocks_per_sm - RESERVED_SHARED_BYTES

    @property
    def _fixed_bytes(self) -> int:
        config = self.config
        stages_bias = self.epilogue == "tma" and self.signature.bias_dtype is not None
        bias = 4 * config.tile_n * config.consumers if stages_bias else 0
        return config.stages * (self.stage_bytes + 2 * BARRIER_BYTES) + bias

    @property
    def _staging_bytes(self) -> int:
        """One buffer, with its barrier, for every consumer warp."""
        return 4 * self.config.consumers * (self.chunk_bytes + BARRIER_BYTES)
