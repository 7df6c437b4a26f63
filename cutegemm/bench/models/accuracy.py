"""How far a step's results are from float32's, and how far they may be."""

import collections
import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

ALLOWED_RATIO = 1.5


def relative_errors(found: Mapping[str, Tensor], exact: Mapping[str, Tensor]) -> dict[str, float]:
    """The relative L2 error of each result. The layers' namesakes count as one tensor."""
    squares: dict[str, Tensor] = collections.defaultdict(lambda: torch.zeros(2).double())
    for name, reference in exact.items():
        difference = found[name].float() - reference
        sums = [part.square().sum() for part in (difference, reference)]
        squares[re.sub(r"\.\d+\.", ".*.", name)] += torch.stack(sums)
    return {name: math.sqrt(error / size) for name, (error, size) in squares.items()}


def objection(errors: Mapping[str, float], yardstick: Mapping[str, float]) -> str | None:
    """Why results with these errors are wrong, or None if they pass."""
    for name, error in errors.items():
        if not error <= ALLOWED_RATIO * yardstick[name]:  # NaN fails too
            return (
                f"the error of {name} is {error:.2e}, "
                f"more than {ALLOWED_RATIO} times {yardstick[name]:.2e}"
            )
    return None


def imitate_fp8(model: nn.Module) -> None:
    """Round the operands of every linear layer to e4m3, with a scale for each row, for good."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = round_rows(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: round_rows(inputs[0]))


def round_rows(x: Tensor) -> Tensor:
    fp8 = torch.float8_e4m3fn
    scales = x.abs().amax(-1, keepdim=True).float().clamp_min(1e-30) / torch.finfo(fp8).max
    return ((x / scales).to(fp8).float() * scales).to(x.dtype)
