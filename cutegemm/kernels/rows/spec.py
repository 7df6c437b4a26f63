"""What is fixed when a row kernel is compiled, and the sizes that are left to its launch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cutegemm.kernels.parts.hardware import ITEM_BYTES

Kind = Literal[
    "softmax",
    "softmax_backward",
    "rms_norm",
    "rms_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "rope",
    "rope_backward",
]

CHUNK_BYTES = 16  # of the widest load
MAX_THREADS = 512
MAX_LEADING = 3  # dimensions that number the rows
PARAMETERS = ("weight", "bias", "grad_weight", "grad_bias")  # the operands that all rows share
SUMS = PARAMETERS[2:]  # over the rows
STREAMED = ("x", "residual", "grad")  # the operands that a long row keeps in shared memory


@dataclass(frozen=True)
class RowSpec:
    kind: Kind
    operands: tuple[tuple[str, str], ...]  # each one's name and type, x first
    vector: int  # adjacent elements in a chunk: CHUNK_BYTES of x, or 1 if any operand is unaligned
    chunks: int = 1  # that a thread has in flight
    leading: int = MAX_LEADING  # or 1, if one stride leads from each row to the next
    clustered: bool = False  # whether several blocks may share a row
    long: bool = False  # whether a row goes through the registers in several parts
    staged: bool = False  # whether those wait in shared memory, or are read again for each pass
    ragged: bool = False  # whether rows start and end within chunks, and alike in every operand
    columns: bool = False  # whether neighbouring threads take neighbouring rows, as memory has them
    early: bool = False  # whether a norm's few rows load the parameters beside x, for less latency
    interleaved: bool = False  # whether `rope` pairs neighbours

    def host_function(self) -> tuple[Callable, tuple]:
        from cutegemm.kernels.rows.device.kernel import host_function

        return host_function(self)

    @property
    def kernel(self) -> "RowSpec":
        """The spec that is compiled. Nothing of this one is left to the launch."""
        return self

    @property
    def types(self) -> dict[str, str]:
        return dict(self.operands)

    @property
    def sums(self) -> list[str]:
        return [name for name in SUMS if name in self.types]

    @property
    def part_bytes(self) -> int:
        """What one thread's part of the streamed operands takes."""
        column = sum(ITEM_BYTES[dtype] for name, dtype in self.operands if name in STREAMED)
        return self.chunks * self.vector * column

    @property
    def persistent(self) -> bool:
        """Whether a block takes many rows, as it must to sum the parameters' gradients."""
        return self.kind.endswith("norm_backward")

    @property
    def resident_threads(self) -> int:
        """How many fit an SM, which limits each to 64 registers or to 128."""
        roomy = self.early or self.columns or self.kind.endswith(("backward", "rope"))
        return MAX_THREADS if roomy else 2 * MAX_THREADS


class Tiling(NamedTuple):
    """A block of `lanes` × `levels` threads takes `levels` rows at a time."""

    lanes: int  # a power of two below a warp, or whole warps
    levels: int
    clusters: int  # in the grid
    cluster: int = 1  # blocks that share a row
    parts: int = 1  # of a row, each with `chunks` chunks for every lane of the cluster


class Geometry(NamedTuple):
    """The sizes that a launch passes beside its addresses."""

    rows: int
    sizes: tuple  # of the leading dimensions, and the width
    strides: tuple  # of each operand, along those
    rotated: int  # the columns that `rope` turns
    tiling: Tiling
