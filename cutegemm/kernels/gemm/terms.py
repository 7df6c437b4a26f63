"""The epilogue's terms. A kernel applies a sequence of them to its accumulators, in float32.

A term says what it loads and what it does to a fragment of the output. Every store path, and both
splits of K, run any sequence but one with a reduction. A load is named after the operator's
argument that supplies it.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

from cutegemm.kernels.parts.chains import count_stores

# A scalar is a Python number. The others are tensors that broadcast to the output: a row is the
# same for every row of it, and a column for every column.
Extent = Literal["scalar", "row", "column", "tile"]

# A reduction leaves one partial result for so many rows, or for so many columns: a warp's chunk.
PARTIAL_ROWS, PARTIAL_COLUMNS = 16, 64
CHAIN_LOADS = tuple(f"t{i}" for i in range(6))


class Fragments(Protocol):
    """What a term can reach: this thread's part of each load, in float32 and shaped like `x`."""

    def __getitem__(self, name: str) -> Any: ...

    def __setitem__(self, name: str, x: Any) -> None: ...

    def __contains__(self, name: str) -> bool: ...

    def activate(self, function: str, x: Any) -> Any: ...

    def rsqrt(self, x: Any) -> Any: ...

    def store(self, x: Any) -> None:
        """Round `x` to the result's type, and store it as a further output."""

    def evaluate(self, chain: str, x: Any) -> Any:
        """Run a chain on `x`, `up` and the loads."""

    def reduce(self, method: str, x: Any) -> Any:
        """Call a method of `Partials` on a copy of `x`, and return what it leaves there."""


@dataclass(frozen=True)
class Term:
    """A term is left out if the call passes none of its tensors."""

    loads: ClassVar[dict[str, Extent]] = {}
    reduces: ClassVar[Extent | None] = None  # to what
    is_heavy: ClassVar[bool] = False  # whether it takes about as long as an activation

    @property
    def stores(self) -> int:
        """Count its further outputs."""
        return 0

    def for_planning(self) -> "Term":
        """Forget what the planner and its tables do not tell apart."""
        return self

    def precompute(self, fragments: Fragments) -> None:
        """Replace rows by what `apply` needs of them. That may be done once for a whole tile."""

    def apply(self, x: Any, fragments: Fragments) -> Any:
        raise NotImplementedError


class Scale(Term):
    loads: ClassVar = {"alpha": "scalar"}

    def apply(self, x: Any, fragments: Fragments) -> Any:
        return x * fragments["alpha"]


class RowScales(Term):
    """Undoes the quantisation of 8-bit operands that have one scale a row."""

    loads: ClassVar = {"scale_a": "column", "scale_b": "row"}

    def apply(self, x: Any, fragments: Fragments) -> Any:
        return x * fragments["scale_a"] * fragments["scale_b"]


class Bias(Term):
    loads: ClassVar = {"bias": "row"}

    def apply(self, x: Any, fragments: Fragments) -> Any:
        return x + fragments["bias"]


class BatchNorm(Term):
    """Normalises each column by given statistics. The gain and the shift may be missing."""

    loads: ClassVar = {
        **dict.fromkeys(("mean", "variance", "gain", "shift"), "row"),
        "eps": "scalar",
    }

    def precompute(self, fragments: Fragments) -> None:
        """Leave a factor in place of the variance, and an addend in place of the mean."""
        factor = fragments.rsqrt(fragments["variance"] + fragments["eps"])
        factor = factor * fragments["gain"] if "gain" in fragments else factor
        shift = fragments["shift"] if "shift" in fragments else 0.0
        fragments["variance"], fragments["mean"] = factor, shift - fragments["mean"] * factor

    def apply(self, x: Any, fragments: Fragments) -> Any:
        return x * fragments["variance"] + fragments["mean"]


class Residual(Term):
    loads: ClassVar = {"c": "tile", "beta": "scalar"}

    def apply(self, x: Any, fragments: Fragments) -> Any:
        return x + (fragments["c"] * fragments["beta"] if "beta" in fragments else fragments["c"])


class Save(Term):
    """Stores the value so far, such as the pre-activation, for the backward pass."""

    stores = 1

    def apply(self, x: Any, fragments: Fragments) -> Any:
        fragments.store(x)
        return x


class SaveUp(Term):
    """Stores a gated product's second accumulator for the backward pass."""

    stores = 1

    def apply(self, x: Any, fragments: Fragments) -> Any:
        fragments.store(fragments["up"])
        return x


@dataclass(frozen=True)
class Activation(Term):
    function: str = ""  # a built-in's name, or a user's traced code. Planning leaves it empty.
    is_heavy = True

    def for_planning(self) -> Term:
        return Activation()

    def apply(self, x: Any, fragments: Fragments) -> Any:
        return fragments.activate(self.function, x)


@dataclass(frozen=True)
class Differentiated(Term):
    """An activation that also stores its derivative, which is all that the backward pass needs.

    In a gated product it stores the result's derivatives by the gate and by `up`.
    """

    function: str = ""
    derivative: str = ""
    gated: bool = False
    is_heavy = True

    @property
    def stores(self) -> int:
        return 1 + self.gated

    def for_planning(self) -> Term:
        return Differentiated(gated=self.gated)

    def apply(self, x: Any, fragments: Fragments) -> Any:
        slope, x = (fragments.activate(each, x) for each in (self.derivative, self.function))
        for each in (slope * fragments["up"], x) if self.gated else (slope,):
            fragments.store(each)
        return x


class LayerScale(Term):
    """Scales each column and adds a residual, after the activation. Either may be missing."""

    loads: ClassVar = {"gamma": "row", "post_residual": "tile"}

    def apply(self, x: Any, fragments: Fragments) -> Any:
        x = x * fragments["gamma"] if "gamma" in fragments else x
        return x + fragments["post_residual"] if "post_residual" in fragments else x


class Gate(Term):
    """Multiplies by a second product, for which b's tile holds two weights: b and `up`."""

    def apply(self, x: Any, fragments: Fragments) -> Any:
        return x * fragments["up"]


class UpBias(Term):
    loads: ClassVar = {"up_bias": "row"}

    def apply(self, x: Any, fragments: Fragments) -> Any:
        fragments["up"] += fragments["up_bias"]
        return x


@dataclass(frozen=True)
class Chain(Term):
    """Any pointwise arithmetic: see parts/chains.py. Its loads may have any extent."""

    text: str = "x"
    loads: ClassVar = dict.fromkeys(CHAIN_LOADS, "row")
    is_heavy = True

    @property
    def stores(self) -> int:
        return count_stores(self.text)

    def for_planning(self) -> Term:
        return Chain("store(x); " * self.stores + "x")

    def apply(self, x: Any, fragments: Fragments) -> Any:
        return fragments.evaluate(self.text, x)


class ColumnSums(Term):
    """Leaves each column's partial sums, as for a bias's gradient."""

    reduces = "row"

    def apply(self, x: Any, fragments: Fragments) -> Any:
        fragments.reduce("sum_columns", x)
        return x


class LogSumExp(Term):
    """Leaves each row's partial log-sum-exps, as maxima and sums, and subtracts the maxima.

    The largest logits are then near 0, where 16 bits lose least of them.
    """

    reduces = "column"

    def apply(self, x: Any, fragments: Fragments) -> Any:
        return fragments.reduce("subtract_maxima", x)
