"""Swap a model's linear layers for ones that multiply with cutegemm, and back.

A swap changes a layer's class, and for FP8 sets one attribute. It stays the same object, with the
same parameters and hooks, so all that refers to it or to them still holds.
"""

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from cutegemm.ops.fp8_linear import (
    UNQUANTIZED,
    check_patterns,
    check_scaling,
    fp8_linear,
    reason_for_16_bits,
)
from cutegemm.ops.gemm import linear
from cutegemm.ops.product import INPUT_DTYPES
from cutegemm.ops.splits import is_sharded


class CutegemmLinear(nn.Linear):
    fp8_training: str | None = None

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(self, CutegemmLinear):  # it was restored, but a hook kept this method
            return type(self).forward(self, input)
        if self.fp8_training:
            return fp8_linear(input, self.weight, self.bias, self.fp8_training)
        return linear(input, self.weight, self.bias)


@dataclass(frozen=True)
class SwapReport:
    """The layers that now use cutegemm, by name, and why each other linear layer does not."""

    swapped: tuple[str, ...]
    left: dict[str, str]
    not_in_fp8: dict[str, str] = field(default_factory=dict)  # swapped, despite `fp8_training`

    def __str__(self) -> str:
        total = len(self.swapped) + len(self.left)
        lines = [f"{len(self.swapped)} of {total} linear layers use cutegemm"]
        lines += [f"  left {name or 'the model'}: {why}" for name, why in self.left.items()]
        lines += [
            f"  {x or 'the model'} is not in FP8: {why}" for x, why in self.not_in_fp8.items()
        ]
        return "\n".join(lines)


def swap_linears(
    model: nn.Module, *, fp8_training: str | None = None, unquantized: Sequence[str] = UNQUANTIZED
) -> SwapReport:
    """Make every `nn.Linear`, and every `Conv1D` of transformers, multiply with cutegemm, in place.

    Parameters, `state_dict` keys, tied weights and hooks stay as they are. `restore_linears` undoes
    it. Either may come before or after `fully_shard` and `parallelize_module`.

    Args:
        fp8_training: "row" or "block", to run each layer's three products in FP8 with such scales.
        unquantized: Shell-style patterns of the names of layers that then stay in 16 bits.
    """
    _check_model(model)
    check_scaling("fp8_training", fp8_training)
    check_patterns("unquantized", unquantized)
    classes = _replacements()
    layers = {name: m for name, m in model.named_modules() if issubclass(type(m), tuple(classes))}
    # Among 16-bit layers a float32 one is so on purpose.
    halved = any(p.dtype in INPUT_DTYPES for m in layers.values() for p in m.parameters())
    dtypes = INPUT_DTYPES if halved else (torch.float32,)
    swapped, left = [], {}
    for name, layer in layers.items():
        if _own_class(layer) in classes.values():
            swapped.append(name)
        elif reason := _reason_to_leave(layer, classes, dtypes):
            left[name] = reason
        else:
            _change_class(layer, classes[_own_class(layer)])
            swapped.append(name)
    not_in_fp8 = {}
    for name in swapped:
        layer, weight = layers[name], layers[name].weight
        vars(layer).pop("fp8_training", None)
        if fp8_training and (reason := reason_for_16_bits(name, weight.shape, unquantized)):
            not_in_fp8[name] = reason
        elif fp8_training:
            vars(layer)["fp8_training"] = fp8_training
    return SwapReport(tuple(swapped), left, not_in_fp8)


def restore_linears(model: nn.Module) -> int:
    """Undo `swap_linears`, on the model or on a copy of it. Returns how many layers changed."""
    _check_model(model)
    originals = {ours: theirs for theirs, ours in _replacements().items()}
    layers = [layer for layer in model.modules() if _own_class(layer) in originals]
    for layer in layers:
        vars(layer).pop("fp8_training", None)
        _change_class(layer, originals[_own_class(layer)])
    return len(layers)


def _own_class(layer: nn.Module) -> type[nn.Module]:
    """Look through the class that `fully_shard` derives from `FSDPModule` and the layer's own."""
    kind, fsdp = type(layer), sys.modules.get("torch.distributed.fsdp")
    is_derived = fsdp and kind.__bases__[:-1] == (fsdp.FSDPModule,) and "forward" not in vars(kind)
    return kind.__bases__[-1] if is_derived else kind


@functools.cache
def _derived_alike(derived: type, new: type) -> type[nn.Module]:
    """Derive a class from `new` as FSDP has made `derived`."""
    return type(f"FSDP{new.__name__}", (derived.__bases__[0], new), dict(vars(derived)))


def _change_class(layer: nn.Module, new: type[nn.Module]) -> None:
    if _own_class(layer) is not type(layer):
        classes: Any = type(layer), new
        new = _derived_alike(*classes)
    # accelerate's hooks keep the bound `forward` in an attribute, and leave it there when they go.
    old_forward = MethodType(type(layer).forward, layer)
    kept = [name for name, x in vars(layer).items() if type(x) is MethodType and x == old_forward]
    layer.__class__ = new
    vars(layer).update(dict.fromkeys(kept, MethodType(new.forward, layer)))
    # Torch 2.11 looks again at a compiled module's class only after a write to its attributes.
    vars(layer)["training"] = vars(layer).pop("training")


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: pass a torch.nn.Module")


def _replacements() -> dict[type[nn.Module], type[nn.Module]]:
    classes: dict[type[nn.Module], type[nn.Module]] = {nn.Linear: CutegemmLinear}
    if "transformers.pytorch_utils" in sys.modules:  # or else no model can hold a Conv1D
        from cutegemm.nn.conv1d import Conv1D, CutegemmConv1D

        classes[Conv1D] = CutegemmConv1D
    return classes


def _reason_to_leave(layer: nn.Module, classes: dict, dtypes: tuple) -> str | None:
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "nn.MultiheadAttention reads its weight and never calls it"
    if _own_class(layer) not in classes:
        return f"it is a {type(layer).__name__}, a subclass that may compute something else"
    if layer.forward != MethodType(type(layer).forward, layer):
        return "its forward method has been replaced"
    weight: Any = layer.weight
    if is_sharded(weight):
        weight = weight.detach().to_local()
    if type(weight) not in (nn.Parameter, Tensor) or weight.layout != torch.strided:
        return "its weight is sparse, or a subclass of Tensor"
    if weight.dtype not in dtypes:
        return f"its weight is {weight.dtype}"
    return None
