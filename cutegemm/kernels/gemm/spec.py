"""Everything that is fixed when a kernel is compiled. Sizes and strides are not."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from cutegemm.kernels.gemm.config import Budget, KernelConfig
from cutegemm.kernels.gemm.copies import PART
from cutegemm.kernels.gemm.packing import BLOCK_DEPTH, BLOCK_ROWS
from cutegemm.kernels.gemm.signature import JOINED, Signature
from cutegemm.kernels.gemm.terms import PARTIAL_COLUMNS
from cutegemm.kernels.parts.hardware import (
    ITEM_BYTES,
    RESERVED_SHARED_BYTES,
    SCALE_BLOCK,
    SM_SHARED_BYTES,
    SWIZZLE_BYTES,
    WARP_ROWS,
    WARPGROUP,
    WGMMA_ROWS,
    ceil_div,
)

BARRIER_BYTES = 8
BULK_SCALES = 4  # in the 16 bytes to which a bulk copy's addresses and size are aligned
MAX_STAGES = 8  # of a tile that is narrowed


@dataclass(frozen=True)
class KernelSpec:
    """A configuration applied to a signature, and the registers and memory that it then takes."""

    signature: Signature
    config: KernelConfig

    def host_function(self) -> tuple[Callable, tuple]:
        from cutegemm.kernels.gemm.device.kernel import host_function

        return host_function(self)

    @cached_property
    def kernel(self) -> "KernelSpec":
        """The spec that is compiled, which is the same for every shape of cluster."""
        return KernelSpec(self.signature, replace(self.config, cluster_m=1, cluster_n=1))

    @property
    def addresses(self) -> tuple[str, ...]:
        """The names of the addresses that a launch passes: inputs, outputs, then scratch memory."""
        signature = self.signature
        return (
            *("a", "b", "up")[: 1 + signature.parts],
            *(load.name for load in signature.tensor_loads),
            *(("block_scales0", "block_scales1") if signature.block_scaling else ()),
            *(("offs",) if signature.groups else ()),
            *(f"{name}{i}" for name in self.joined_names for i in range(1, JOINED)),
            *(f"out{i}" for i in range(signature.outputs)),
            *(("partials",) if signature.reduces else ()),
            *(("workspace", "tile_list") if self.has_scratch else ()),
        )

    @property
    def joined_names(self) -> tuple[str, ...]:
        """The names of the addresses that stand for several tensors."""
        if (operand := self.signature.joined) is None:
            return ()
        return "ab"[operand], *(x.name for x in self.signature.loads if x.name == "bias")

    @property
    def has_scratch(self) -> bool:
        return self.config.split == "stream" or self.signature.groups is not None

    @cached_property
    def misfit(self) -> str | None:
        """Why the configuration cannot serve the signature, or None if it can."""
        signature, config = self.signature, self.config
        tiles, rows = signature.count("tile"), signature.count("row")
        plain = not (signature.gated or signature.groups) and signature.item_bytes == 2
        if config.thread_loads and (not plain or signature.im2col is not None):
            return "threads load only for plain 16-bit products"
        if (signature.gated or signature.groups or signature.promotes) and config.narrowest:
            return "gated, grouped and promoted products have tiles of one width"
        unsplit_rows = config.split == "none" and signature.out_major == "n"
        if signature.reduces and not (unsplit_rows and self.epilogue == "tma"):
            return "a reduction needs the TMA epilogue, with K whole and the operands not swapped"
        if signature.reduces == "column" and self.chunk_n != PARTIAL_COLUMNS:
            return f"a reduction along the rows needs chunks of {PARTIAL_COLUMNS} columns"
        if signature.packing and (config.split != "cluster" or config.consumer_rows != BLOCK_ROWS):
            return (
                "a packed weight needs a cluster's epilogue, and a consumer for each block of rows"
            )
        if signature.groups == "n" and not signature.packing:
            return "groups along N are computed as their transpose"
        if (signature.groups == "k" or signature.promotes) and config.pingpong:
            return "ping-pong needs equally long tiles, and main loops that never pause"
        if config.thread_loads == (signature.a_aligned and signature.b_aligned):
            return "threads load the operands that are not aligned, and only those"
        if config.tile_k * signature.item_bytes < SWIZZLE_BYTES:
            return f"a step along K is at least {SWIZZLE_BYTES} bytes"
        if signature.splits_floats and config.tile_k != 2 * PART:
            return f"a step takes the high and the low parts of {PART} float32 numbers"
        if self.columns % (32 if self.epilogue == "strided" else 16):
            return "the epilogue needs a whole number of 16 columns, or of 32 if it is strided"
        row, column = self.partial_strides
        partial_bytes = 4 * max(row * config.tile_m, column * config.tile_n)
        if config.split == "cluster" and partial_bytes > self._least_pipeline_bytes:
            return "the partial sums do not fit in the pipeline"
        if not self.fits_shared_memory:
            return "it needs too much shared memory"
        if tiles > 1 and self.epilogue == "tma" and self.staged_chunks < min(self.chunks, 2):
            return "with buffers for one chunk, each would wait for its tiles to be loaded"
        scaled_columns = signature.block_scaling and signature.block_scaling[1] == "1x128"
        if self.spare_registers < 32 + config.tile_n // 4 * bool(scaled_columns):
            return "too few registers are left beside the accumulators"
        if signature.outputs >= 3 and self.spare_registers < 64:
            return "too few registers are left for three outputs"
        crowded = config.narrowest and config.consumers == 3 and self.spare_registers <= 64
        vectors = max(rows, signature.count("column") * (signature.item_bytes == 2))
        if crowded and tiles and vectors > 1:
            return "three consumers have too few registers for two vectors and a tile at once"
        spare = self.budget.registers - config.accumulators
        if self.epilogue == "strided" and spare < (96 if self.gathers or signature.gated else 48):
            return "too few registers are left for the strided epilogue"
        return None

    @cached_property
    def epilogue(self) -> Literal["tma", "strided", "cluster"]:
        if self.config.split == "cluster":
            return "cluster"
        whole_chunks = self.signature.out_major == "n" or self.columns % WGMMA_ROWS == 0
        return "tma" if self.signature.suits_tma and whole_chunks else "strided"

    @property
    def gathers(self) -> bool:
        """Whether the strided epilogue loads more than one value for a thread's column."""
        return self.signature.count("column", "tile") > 0

    @cached_property
    def widths(self) -> range:
        """The widths that a launch may choose from. wgmma's step is 8, or 16 for int8."""
        config, signature = self.config, self.signature
        coarse = signature.b_major != "k" or self.epilogue == "strided"
        step = 32 if coarse else 16 if signature.dtype == "int8" else 8
        step = PARTIAL_COLUMNS if signature.reduces == "column" else step
        first = config.narrowest + -config.narrowest % step if config.narrowest else config.tile_n
        return range(first, config.tile_n + 1, step)

    def stage_rows(self, width: Any) -> Any:
        """Count b's rows in a stage. Unless K is its major mode, they come in panels."""
        panel = self.piece_rows[1]
        return width if self.signature.b_major == "k" else (width + panel - 1) // panel * panel

    def stages(self, width: int) -> int:
        row_bytes = self.config.tile_k * self.signature.item_bytes
        room = self.pipeline_bytes // ((self.config.tile_m + self.stage_rows(width)) * row_bytes)
        return min(room, self.most_stages) if self.config.narrowest else self.config.stages

    @property
    def most_stages(self) -> int:
        return MAX_STAGES if self.config.narrowest else self.config.stages

    @cached_property
    def pipeline_bytes(self) -> int:
        """With many widths the pipeline takes all that is left, in whole swizzle patterns."""
        spare = max(self._room - self.chunk_buffers * self._staging_bytes, 0)
        return self._least_pipeline_bytes + (spare // 1024 * 1024 if self.config.narrowest else 0)

    @cached_property
    def budget(self) -> Budget:
        return self.config.budget(
            self._partial_accumulators, 4 if self.signature.block_scaling else 2
        )

    @property
    def spare_registers(self) -> int:
        return self.budget.registers - self.config.accumulators - self._partial_accumulators

    @property
    def _partial_accumulators(self) -> int:
        """The registers that hold one wgmma's FP8 result until it is promoted, or float32's two."""
        if self.signature.splits_floats:
            return 2 * self.config.accumulators
        return WGMMA_ROWS * self.config.tile_n // WARPGROUP if self.signature.promotes else 0

    @property
    def columns(self) -> int:
        """The columns of the output in a tile."""
        return self.config.tile_n // self.signature.parts

    @property
    def b_rows(self) -> int:
        """Those of a stage. Beside packed weights they serve the gate and `up` alike."""
        return self.columns if self.signature.packing else self.config.tile_n

    @property
    def run_bytes(self) -> int:
        """The bytes of a packed weight that one consumer takes in a step."""
        assert self.signature.packing is not None
        return self.signature.packing.block_bytes * (self.config.tile_k // BLOCK_DEPTH)

    @property
    def a_bytes(self) -> int:
        """The size of a's stages, up to where a swizzle's pattern can start."""
        config, signature = self.config, self.signature
        stage = config.tile_m * config.tile_k * signature.item_bytes
        if signature.packing:
            stage = config.consumers * signature.parts * self.run_bytes
        return ceil_div(config.stages * stage, 1024) * 1024

    @property
    def _least_pipeline_bytes(self) -> int:
        config = self.config
        return (
            self.a_bytes + config.stages * self.b_rows * config.tile_k * self.signature.item_bytes
        )

    @cached_property
    def piece_rows(self) -> tuple[int, ...]:
        """An edge tile of a, and of b, is loaded in pieces of this many rows."""
        majors = self.signature.a_major, self.signature.b_major
        sides = zip((self.config.tile_m, self.columns), majors, strict=True)
        return tuple(
            math.gcd(rows, 64 if major != "k" else 32 if rows >= 128 else 16)
            for rows, major in sides
        )

    @property
    def scale_rows(self) -> tuple[int, ...]:
        """How many rows of a's tile, and of b's, are sure to have the same block scale."""
        tile = self.config.tile_m, self.config.tile_n
        sides = zip(tile, self.signature.block_scaling or (), strict=True)
        return tuple(math.gcd(rows, SCALE_BLOCK) if x == "128x128" else 1 for rows, x in sides)

    @property
    def scale_counts(self) -> tuple[int, int]:
        """A's and b's block scales in a tile, for one block of K."""
        a_rows, b_rows = self.scale_rows
        return self.config.tile_m // a_rows, self.config.tile_n // b_rows

    @property
    def scale_pitches(self) -> tuple[int, ...]:
        """The floats that a's and b's block scales take in shared memory."""
        return tuple(count + -count % BULK_SCALES for count in self.scale_counts)

    @property
    def partial_strides(self) -> tuple[int, int]:
        """The strides of a tile of partial sums in shared memory, padded against conflicts."""
        if self.signature.out_major == "n":
            return self.config.tile_n + 8, 1
        return 1, self.config.tile_m + 4

    @property
    def chunk_n(self) -> int:
        """A warp stores its rows in chunks this wide: up to 128 bytes, the widest swizzle."""
        if self.epilogue == "strided":
            return 32  # a column for each lane
        widths = (32, 16) if self.signature.out_dtype == "float32" else (64, 32, 48, 16)
        return next((width for width in widths if self.columns % width == 0), 16)

    @property
    def chunks(self) -> int:
        """A warp's chunks of the output in one tile."""
        return self.config.consumer_rows // WGMMA_ROWS * (self.columns // self.chunk_n)

    @property
    def chunk_bytes(self) -> int:
        if self.epilogue == "strided":
            return WARP_ROWS * (self.chunk_n + 8) * 4
        return WARP_ROWS * self.chunk_n * ITEM_BYTES[self.signature.out_dtype]

    @cached_property
    def chunk_buffers(self) -> int:
        """A warp's staging buffers: as many as the pipeline leaves room for."""
        if self.epilogue != "tma":
            return self.signature.parts * (self.epilogue == "strided")
        slots, room = self.signature.slots, self._room // self._staging_bytes
        together = slots if self.signature.count("tile") else 1
        return max(together, min(room - room % together, self.chunks * slots))

    @property
    def staged_chunks(self) -> int:
        """How many chunks of the terms' tiles have buffers at one time."""
        return self.chunk_buffers // self.signature.slots

    @property
    def loops_over_chunks(self) -> bool:
        """Whether the epilogue is a loop. Unrolled, ping-pong's outgrows the instruction cache.

        But a loop frees no registers as it goes, and a loaded tile or a second output needs some.
        """
        signature = self.signature
        heavy = self.config.pingpong and signature.activated and self.chunks > 1
        return heavy and signature.outputs == 1 and not signature.count("tile")

    @property
    def held_chunks(self) -> int:
        """How many of a tile's last chunks wait in registers while the next tile starts."""
        signature = self.signature
        alone = signature.outputs == 1 and not signature.count("tile")
        if self.epilogue != "tma" or self.config.pingpong or signature.reduces or not alone:
            return 0
        spare = self.spare_registers - 48 - 16 * (signature.count("row", "column") > 1)
        fit = spare // (self.chunk_bytes // WARPGROUP)  # 32 lanes of 4 bytes
        return max(0, min(self.chunks - self.chunk_buffers, self.chunk_buffers, fit))

    @property
    def shared_bytes(self) -> int:
        return self.pipeline_bytes + self._small_bytes + self.chunk_buffers * self._staging_bytes

    @property
    def fits_shared_memory(self) -> bool:
        return self.chunk_buffers * self._staging_bytes <= self._room

    @property
    def _room(self) -> int:
        """The shared memory that is left for staging buffers, and for further stages."""
        limit = SM_SHARED_BYTES // self.config.blocks_per_sm - RESERVED_SHARED_BYTES
        return limit - self._least_pipeline_bytes - self._small_bytes

    @property
    def _small_bytes(self) -> int:
        """The pipeline's barriers, the epilogue's vectors and the block scales."""
        config, signature = self.config, self.signature
        floats = 0
        if self.epilogue == "tma":  # each consumer's rows and columns
            floats += signature.count("row") * config.tile_n * config.consumers
            floats += signature.count("column") * config.consumer_rows * config.consumers
        if signature.block_scaling:
            blocks = config.stages * config.tile_k // SCALE_BLOCK
            floats += blocks * sum(self.scale_pitches)
        return 2 * BARRIER_BYTES * self.most_stages + 4 * floats

    @property
    def _staging_bytes(self) -> int:
        """The size of one staging buffer, with its barrier, for every consumer warp."""
        return 4 * self.config.consumers * (self.chunk_bytes + BARRIER_BYTES)
