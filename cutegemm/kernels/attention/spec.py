"""All that is fixed when an attention kernel is compiled.

Every pass has the same shape. A block keeps a tile's rows of some *resident* operands in shared
memory, while the rows of two *streamed* operands go by in steps. Each step makes a block of scores,
with a row for each resident row and a column for each streamed one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cutegemm.kernels.parts.hardware import (
    RESERVED_SHARED_BYTES,
    SM_SHARED_BYTES,
    WARPGROUP,
    WGMMA_ROWS,
    DType,
)

PassName = Literal["forward", "dq", "dkv", "dk", "dv"]
# Where a sequence's keys are: a whole matrix, a part of the packed rows, a matrix's first rows, or
# pages.
Keys = Literal["whole", "packed", "counted", "paged"]

MAX_WIDTH = 256
WIDTH_STEP = 32  # a kernel serves the widths that round up to its own
ITEM_BYTES = 2
MOST_STAGES = 4
STATISTICS = 3  # floats for each query, that the backward passes read
BARRIER_BYTES = 384  # with the tiles' records
PARTIAL_TAIL = 8  # floats after a split's row of results: its maximum, its sum, and padding


class Pass(NamedTuple):
    resident: tuple[str, ...]
    streamed: tuple[str, str]
    results: tuple[str, ...]  # each leaves through the buffer of the resident operand in its place


PASSES: dict[PassName, Pass] = {
    "forward": Pass(("q",), ("k", "v"), ("out",)),
    "dq": Pass(("q", "grad_out"), ("k", "v"), ("dq",)),
    "dkv": Pass(("k", "v"), ("q", "grad_out"), ("dk", "dv")),
    # A wide head's two gradients do not fit a thread's registers together.
    "dk": Pass(("k", "v"), ("q", "grad_out"), ("dk",)),
    "dv": Pass(("k",), ("q", "grad_out"), ("dv",)),
}


class Tiling(NamedTuple):
    consumers: int  # warpgroups, each with 64 resident rows
    columns: int  # streamed rows in a step

    def __str__(self) -> str:
        return f"{WGMMA_ROWS * self.consumers}×{self.columns}"


class Signature(NamedTuple):
    """What kind of call it is. Its sizes, scale, soft cap and window are run-time values."""

    dtype: DType
    key_width: int  # rounded up, as is the next
    value_width: int
    mask: str | None  # the type of its elements
    capped: bool
    packed: bool  # whether the queries are
    keys: Keys


@dataclass(frozen=True)
class AttentionSpec:
    signature: Signature
    name: PassName
    tiling: Tiling

    def __post_init__(self) -> None:
        if self.tiling.columns % 16 or not 1 <= self.tiling.consumers <= 3 or self.stages < 2:
            raise ValueError(f"a tile of {self.tiling} cannot serve {self.signature}")

    def host_function(self) -> tuple[Callable, tuple]:
        from cutegemm.kernels.attention.device.kernel import Attention

        attention = Attention(self)
        return attention, attention.placeholders()

    @property
    def operands(self) -> Pass:
        return PASSES[self.name]

    @property
    def transposed(self) -> bool:
        """Whether the rows of the scores are keys, and their columns queries."""
        return self.operands.resident[0] == "k"

    @property
    def scales_first(self) -> bool:
        """Whether scores become logits before the softmax, which otherwise scales them for free."""
        return self.signature.capped or self.signature.mask not in (None, "bool")

    def width(self, matrix: str) -> int:
        return self.signature.key_width if has_key_width(matrix) else self.signature.value_width

    @property
    def panel_width(self) -> int:
        return 32 if (self.signature.key_width | self.signature.value_width) % 64 else 64

    @property
    def resident_widths(self) -> list[int]:
        resident, _, results = self.operands
        return [max(map(self.width, (x, *results[i : i + 1]))) for i, x in enumerate(resident)]

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.tiling.consumers + 1)

    @property
    def registers(self) -> tuple[int, int] | None:
        """A producer's and a consumer's, where the block cannot have the most for every thread."""
        two = (40, 232) if self.name == "forward" else (24, 240)
        return {1: None, 2: two, 3: (32, 160)}[self.tiling.consumers]

    @property
    def resident_stages(self) -> int:
        """With two, a tile's operands arrive and its results leave while another is at work."""
        return 2 if self._stages_beside(2) >= 2 else 1

    @property
    def stages(self) -> int:
        return min(self._stages_beside(self.resident_stages), MOST_STAGES)

    @property
    def shared_bytes(self) -> int:
        buffers = self.resident_stages * self._resident_bytes + self.stages * self._stage_bytes
        return buffers + BARRIER_BYTES

    @property
    def _resident_bytes(self) -> int:
        return self.tiling.consumers * WGMMA_ROWS * sum(self.resident_widths) * ITEM_BYTES

    @property
    def _stage_bytes(self) -> int:
        row = sum(map(self.width, self.operands.streamed)) * ITEM_BYTES
        return self.tiling.columns * (row + 4 * STATISTICS * self.transposed)

    def _stages_beside(self, resident_stages: int) -> int:
        free = SM_SHARED_BYTES - RESERVED_SHARED_BYTES - BARRIER_BYTES
        return (free - resident_stages * self._resident_bytes) // self._stage_bytes


def has_key_width(matrix: str) -> bool:
    return matrix in ("q", "k", "dq", "dk")
