"""`quantize_weights`: replaces the weights of a model's linear layers, in place."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from cutegemm.ops.product import INPUT_DTYPES
from cutegemm.quantized.formats import check_dtype, check_options
from cutegemm.quantized.weight import QuantizedWeight

# Subclasses whose `forward` is known to be their base class's product.
SWAPPED = ("CutegemmLinear", "CutegemmConv1D")


@dataclass(frozen=True)
class QuantizeReport:
    """The layers whose weights are now quantised, by name, and why each other one's is not."""

    quantized: tuple[str, ...]
    left: dict[str, str]
    bytes_before: int  # of those layers' weights
    bytes_after: int

    def __str__(self) -> str:
        lines = [
            f"{len(self.quantized)} of {len(self.quantized) + len(self.left)} linear layers were "
            f"quantised, from {self.bytes_before / 2**20:.1f} to {self.bytes_after / 2**20:.1f} MiB"
        ]
        lines += [f"  left {name or 'the model'}: {why}" for name, why in self.left.items()]
        return "\n".join(lines)


def quantize_weights(
    model: nn.Module,
    format: str,
    *,
    group: int | str | None = None,
    zeros: bool | None = None,
    dtype: torch.dtype | None = None,
    skip: str | Sequence[str] = "*lm_head",
) -> QuantizeReport:
    """Give every `nn.Linear`, and every `Conv1D` of transformers, a frozen `QuantizedWeight`.

    Each weight is rounded on its own device and dropped before the next. Shared weights, such as
    tied embeddings, are left alone.

    Args:
        format, group, zeros: As for `QuantizedWeight.from_float`.
        dtype: For float32 layers, which otherwise stay as they are: the type of the autocast under
            which they will run.
        skip: Patterns, as in a shell, for the names of layers to leave.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: pass a torch.nn.Module")
    check_options(format, group, zeros)
    check_dtype(dtype or torch.bfloat16)
    patterns = [skip] if isinstance(skip, str) else skip
    owners = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, (nn.Linear, conv1d))}
    left = {}
    for name, layer in layers.items():
        if pattern := next((x for x in patterns if fnmatchcase(name, x)), None):
            left[name] = f"skip has {pattern!r}"
        elif type(layer) not in (nn.Linear, conv1d) and type(layer).__name__ not in SWAPPED:
            left[name] = f"it is a {type(layer).__name__}, which may compute something else"
        elif reason := _reason_to_leave(layer.weight, owners[id(layer.weight)], dtype):
            left[name] = reason
    chosen = {name: layer for name, layer in layers.items() if name not in left}
    for name, layer in chosen.items():  # before any has changed
        if not all(x.isfinite() for x in layer.weight.detach().aminmax()):
            raise ValueError(f"{name}.weight has a NaN or an infinity: nothing was quantised")

    before = sum(layer.weight.nbytes for layer in chosen.values())
    for layer in chosen.values():
        weight, is_linear = layer.weight.detach(), isinstance(layer, nn.Linear)
        own = weight.dtype if weight.dtype in INPUT_DTYPES else dtype
        weight = weight if is_linear else weight.T
        weight = QuantizedWeight.from_float(weight, format, group=group, zeros=zeros, dtype=own)
        layer.weight = nn.Parameter(weight if is_linear else weight.T, requires_grad=False)
    after = sum(layer.weight.nbytes for layer in chosen.values())
    return QuantizeReport(tuple(chosen), left, before, after)


def _reason_to_leave(weight: Tensor, owners: int, dtype: torch.dtype | None) -> str | None:
    if isinstance(weight, QuantizedWeight):
        return "it is quantised already"
    if type(weight) is not nn.Parameter or weight.layout != torch.strided:
        return "its weight is sparse, computed, or a subclass of Tensor"
    if owners > 1:
        return "its weight is tied to another module's"
    if weight.is_meta or not weight.numel():
        return "its weight is empty, or is not in memory"
    if weight.dtype not in INPUT_DTYPES and (dtype is None or weight.dtype != torch.float32):
        return f"its weight is {weight.dtype}: convert the model to 16 bits, or pass dtype"
    return None
