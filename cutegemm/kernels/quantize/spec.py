"""What is fixed when this family's kernels are compiled, and how their blocks cut up a tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutegemm.kernels.parts.hardware import SCALE_BLOCK, WARP, ceil_div

RECIPES = ("tensor", "row", "1x128", "128x128")

CHUNK = 8  # elements that a thread moves at once: 16 bytes in, 8 out
THREADS = 256
MAX_THREADS = 1024
PEAK_BLOCKS = 512  # that look for a whole tensor's peak: about four for each SM
SAMPLE = 16  # adjacent 16-bit words that `refresh` hashes: a sector


@dataclass(frozen=True)
class QuantizeSpec:
    dtype: str
    out_dtype: str
    recipe: str
    aligned: bool  # every chunk of x is whole, contiguous and on a multiple of 16 bytes

    def host_function(self) -> tuple[Callable, tuple]:
        from cutegemm.kernels.quantize.kernel import host_function

        return host_function(self)

    @property
    def blocked(self) -> bool:
        """Whether a tile is SCALE_BLOCK wide. A thread's chunks then lie below each other."""
        return self.recipe in ("1x128", "128x128")

    @property
    def chunks(self) -> int:
        """How many a thread holds. All are loaded before any is used, which hides the latency."""
        return 8 if self.recipe == "128x128" else 4


@dataclass(frozen=True)
class TransposeSpec(QuantizeSpec):
    """Quantises a matrix's transpose. Whatever the recipe, a tile is a square of SCALE_BLOCK."""

    both: bool  # whether the matrix itself is quantised too

    blocked = True
    chunks = CHUNK

    def host_function(self) -> tuple[Callable, tuple]:
        from cutegemm.kernels.quantize.transpose import host_function

        return host_function(self)


class Tiling(NamedTuple):
    """A block of `lanes` × `levels` threads takes one tile of a (batch, rows, K) tensor."""

    lanes: int  # along K
    levels: int  # along the rows
    across: int  # a matrix's tiles along K
    down: int
    tiles: int
    parts: int  # a row that is too long for a block's registers goes through them in parts

    @staticmethod
    def of(spec: QuantizeSpec, sizes: tuple[int, ...]) -> "Tiling":
        batch, rows, k = sizes
        held = CHUNK * spec.chunks
        if spec.blocked:
            lanes = SCALE_BLOCK // CHUNK
        elif spec.recipe == "row":
            lanes = min(WARP * ceil_div(k, WARP * held), MAX_THREADS)
        else:
            lanes = WARP if rows >= THREADS // WARP else THREADS
        levels = max(THREADS // lanes, 1)
        height, width = (
            (levels * spec.chunks, SCALE_BLOCK) if spec.blocked else (levels, lanes * held)
        )
        down, columns = ceil_div(rows, height), ceil_div(k, width)
        across, parts = (1, columns) if spec.recipe == "row" and not spec.blocked else (columns, 1)
        return Tiling(lanes, levels, across, down, batch * down * across, parts)


class Geometry(NamedTuple):
    """The sizes that a launch passes beside its addresses."""

    sizes: tuple  # batch, rows and K
    strides: tuple  # of x, the values and the scales, each along those three
    tiling: Tiling


@dataclass(frozen=True)
class RefreshSpec:
    weight_dtype: str
    dtype: str  # the 16-bit type to which the model rounds the weight
    out_dtype: str

    def host_function(self) -> tuple[Callable, tuple]:
        from cutegemm.kernels.quantize.refresh import host_function

        return host_function(self)


class Band(NamedTuple):
    """Some rows of a weight, of which one stride is 1, and of its copy. Each field is an int64."""

    weight: Any  # the first four are addresses
    values: Any
    scales: Any
    hash: Any
    rows: Any
    k: Any
    row_stride: Any
    column_stride: Any
