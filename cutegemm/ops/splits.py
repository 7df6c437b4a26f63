"""The terms in which an operator states its sharding rule. placing.py applies the rules.

Importing `torch.distributed.tensor` takes about a second, so that waits for the first DTensor.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, Literal, NamedTuple

from torch import Tensor

PARTIAL: Final = "partial"

# What a rank holds of a tensor: a shard of this dimension, one addend of it, or with None all.
Cut = int | Literal["partial"] | None

# Each declaration, and what computes its call on one rank. A graph can hold a name, but no class.
declared: dict[str, tuple[Any, Callable[..., Sequence[Tensor]]]] = {}


class Split(NamedTuple):
    """One way to share a call among the ranks along one dimension of a device mesh.

    If each rank calls the operator on its `cuts` of the arguments, it gets the cut `result` of
    every result. An argument that is not named is replicated. So is one that broadcasts along a
    sharded result: it lacks the dimension, or has size 1 there.

    Attributes:
        units: If given, the number of shards has to divide it.
        unfused: The call has an epilogue, which cannot be applied to the partial sums that these
            cuts give. The operator's `unfused` computes it then.
    """

    result: Cut
    cuts: Mapping[str, Cut]
    units: int | None = None
    unfused: bool = False


def is_sharded(x: object) -> bool:
    """Whether `x` is a DTensor, with any placements. Dynamo can trace this, with no import."""
    return type(x).__name__ == "DTensor"


def summed(x: Any) -> Tensor:
    """Add up a DTensor's partial sums, if it has any."""
    from torch.distributed.tensor import Replicate

    return x.redistribute(placements=[Replicate() if p.is_partial() else p for p in x.placements])


def declare(declaration: type, on_one_rank: Callable[[tuple], Sequence[Tensor]]) -> str:
    """Make an operator take DTensors, and return its name for `call_sharded`."""
    declared[name := f"{declaration.__module__}.{declaration.__name__}"] = declaration, on_one_rank
    return name


def call_sharded(name: str, arguments: tuple, out: Tensor | None = None) -> Sequence[Tensor]:
    if out is not None:
        raise ValueError("out is given in a call on DTensors: use the result instead")
    from cutegemm.ops.sharded import run_sharded

    return run_sharded(name, *arguments)
