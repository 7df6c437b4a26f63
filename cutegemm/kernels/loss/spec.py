"""What is fixed when the loss's kernel is compiled, and what a launch passes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

# The gradient of a logit is at most 1, and most are tiny. It is stored times this, which keeps
# those within float16's range.
GRADIENT_SCALE = 2.0**14


@dataclass(frozen=True)
class LossSpec:
    dtype: str
    bias_dtype: str | None
    capped: bool
    part_columns: int  # logits that share a partial maximum

    def host_function(self) -> tuple[Callable, tuple]:
        from cutegemm.kernels.loss.kernel import host_function

        return host_function(self)


class Addresses(NamedTuple):
    logits: Any  # (tokens, vocabulary), each less its part's maximum
    partials: Any  # (part, 2, tokens): a maximum, and a sum of exponentials relative to it
    x: Any
    weight: Any
    bias: Any
    target: Any
    losses: Any


class Geometry(NamedTuple):
    """Each field is an int64. Strides are in elements."""

    tokens: Any
    vocabulary: Any
    width: Any
    pitch: Any  # of the logits' rows, which are padded to whole parts
    x_row: Any
    x_column: Any
    weight_row: Any
    weight_column: Any
    bias_stride: Any
    target_stride: Any
    ignore_index: Any
    differentiates: Any  # 1 if the logits are to be replaced by their gradient
