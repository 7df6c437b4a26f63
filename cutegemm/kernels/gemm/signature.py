"""What kind of product a kernel computes: its types, layouts and epilogue, but no size."""

from typing import Literal, NamedTuple

from cutegemm.kernels.gemm.packing import Packing
from cutegemm.kernels.gemm.terms import Extent, Term
from cutegemm.kernels.parts.hardware import ITEM_BYTES, DType

BlockScaling = Literal["1x128", "128x128"]  # the rows and the depth that one scale covers
JOINED = 3  # weights in a joined product, of which the last ones may be empty
Groups = Literal["m", "n", "k"]  # the mode that offsets cut into groups


class Load(NamedTuple):
    """An input of the epilogue, as it is in this call: a bias may be a column, or a tile."""

    name: str
    extent: Extent
    dtype: DType = "float32"
    like_out: bool = False  # a tile that is aligned, with the output's type and major mode

    def swapped(self) -> "Load":
        opposite: dict[Extent, Extent] = {"row": "column", "column": "row"}
        return self._replace(extent=opposite.get(self.extent, self.extent))


class Signature(NamedTuple):
    """The types and layouts of a product `out[m, n] = terms(sum(a[m, k] * b[n, k]))`.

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
    b_dtype: DType | None = None  # where it is not a's
    block_scaling: tuple[BlockScaling, BlockScaling] | None = None  # a's and b's
    promotes: bool = False  # the tensor cores' sums are added up in float32 every few steps
    groups: Groups | None = None
    terms: tuple[Term, ...] = ()
    loads: tuple[Load, ...] = ()
    gated: bool = False  # b's tile holds two weights, and the terms get a second accumulator
    joined: int | None = None  # which operand, a (0) or b (1), is several weights: see `Problem`
    packing: Packing | None = None  # of the weight, which a kernel takes as its operand a
    im2col: int | None = None  # which operand is an image's im2col matrix: see `Problem`

    def swapped(self) -> "Signature":
        """Return the signature of the transposed product."""
        return self._replace(
            dtype=self.b_dtype or self.dtype,
            b_dtype=self.b_dtype and self.dtype,
            a_major="k" if self.b_major == "k" else "m",
            b_major="k" if self.a_major == "k" else "n",
            a_aligned=self.b_aligned,
            b_aligned=self.a_aligned,
            block_scaling=self.block_scaling and self.block_scaling[::-1],
            out_major="m" if self.out_major == "n" else "n",
            groups=swapped_groups(self.groups),
            loads=tuple(load.swapped() for load in self.loads),
            joined=None if self.joined is None else 1 - self.joined,
            im2col=None if self.im2col is None else 1 - self.im2col,
        )

    def with_any_activation(self) -> "Signature":
        """Forget which function the activation is. The planner and its tables treat all alike."""
        return self._replace(terms=tuple(term.for_planning() for term in self.terms))

    def count(self, *extents: Extent) -> int:
        """Count the loads of these extents."""
        return sum(load.extent in extents for load in self.loads)

    @property
    def tensor_loads(self) -> tuple[Load, ...]:
        return tuple(load for load in self.loads if load.extent != "scalar")

    @property
    def scalars(self) -> tuple[str, ...]:
        return tuple(load.name for load in self.loads if load.extent == "scalar")

    @property
    def item_bytes(self) -> int:
        """The size of an element of a or b."""
        return ITEM_BYTES[self.dtype]

    @property
    def splits_floats(self) -> bool:
        """Whether the operands are the high and low parts of float32 numbers."""
        return self.promotes and self.dtype == "float32"

    @property
    def sums_taps(self) -> bool:
        """Whether K runs through a window's taps, as in a convolution's forward pass."""
        return self.im2col is not None and (self.a_major, self.b_major)[self.im2col] == "k"

    @property
    def activated(self) -> bool:
        return any(term.is_heavy for term in self.terms)

    @property
    def reduces(self) -> Extent | None:
        return next((term.reduces for term in self.terms if term.reduces), None)

    @property
    def parts(self) -> int:
        """How many weights share a tile of b, and so how many accumulators make an output."""
        return 2 if self.gated else 1

    @property
    def outputs(self) -> int:
        return 1 + sum(term.stores for term in self.terms)

    @property
    def slots(self) -> int:
        """The staging buffers that a chunk takes. Its outputs leave from those of its tiles."""
        return max(self.count("tile"), self.outputs)

    @property
    def suits_tma(self) -> bool:
        """Whether the TMA epilogue can run the terms."""
        # stmatrix transposes 16-bit results on their way to those buffers.
        transposes = ITEM_BYTES[self.out_dtype] == 2 and not self.gated and not self.groups
        return (
            self.out_aligned
            and (self.out_major == "n" or transposes)
            and all(load.like_out for load in self.loads if load.extent == "tile")
        )


def swapped_groups(groups: Groups | None) -> Groups | None:
    return "n" if groups == "m" else "m" if groups == "n" else groups
