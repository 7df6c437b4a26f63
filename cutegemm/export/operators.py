"""The operators that can be named in words, such as `linear n=4096 k=1024 bias activation=gelu`.

The command line, the ONNX Runtime provider and the TVM pass all say in these words what they need.
Each leaves one size open: the rows, or a convolution's batch. Every tensor is dense.
"""

from typing import Annotated, Any, Literal

import msgspec
import torch
from torch import Tensor

from cutegemm.ops import conv, gated_linear, gemm, norms
from cutegemm.ops.operator import Operator
from cutegemm.ops.windows import parse_window

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Padding = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Named(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="op"):
    dtype: Literal["fp16", "bf16"] = "bf16"

    def __call__(self, size: int) -> Operator:
        raise NotImplementedError

    def tensor(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=DTYPES[self.dtype], device="meta")

    def optional(self, present: bool, *shape: int) -> Tensor | None:
        return self.tensor(*shape) if present else None


class Linear(Named, frozen=True, tag="linear"):
    n: Size
    k: Size
    bias: bool = False
    residual: bool = False
    activation: str | None = None
    post_residual: bool = False
    transposed: bool = False  # the weight lies in memory as (K, N)

    def __call__(self, size: int) -> Operator:
        return gemm.Linear(
            self.tensor(size, self.k),
            self.tensor(self.k, self.n).T if self.transposed else self.tensor(self.n, self.k),
            self.optional(self.bias, self.n),
            self.optional(self.residual, size, self.n),
            self.activation,
            post_residual=self.optional(self.post_residual, size, self.n),
        )


class GatedLinear(Named, frozen=True, tag="gated_linear"):
    n: Size
    k: Size
    bias: bool = False
    activation: str = "silu"

    def __call__(self, size: int) -> Operator:
        weight, bias = self.tensor(self.n, self.k), self.optional(self.bias, self.n)
        x = self.tensor(size, self.k)
        return gated_linear.GatedLinear(x, weight, weight, self.activation, bias, bias)


class Conv2d(Named, frozen=True, tag="conv2d"):
    """The images and the weight have their channels last. A pair is a height and a width."""

    in_channels: Size
    out_channels: Size
    image: tuple[Size, Size]
    kernel: tuple[Size, Size]
    stride: tuple[Size, Size] = (1, 1)
    padding: tuple[Padding, Padding] = (0, 0)
    dilation: tuple[Size, Size] = (1, 1)
    bias: bool = False
    residual: bool = False
    activation: str | None = None

    def __call__(self, size: int) -> Operator:
        x = self.tensor(size, *self.image, self.in_channels).permute(0, 3, 1, 2)
        weight = self.tensor(self.out_channels, *self.kernel, self.in_channels).permute(0, 3, 1, 2)
        window = parse_window(self.kernel, self.stride, self.padding, self.dilation)
        window.check(x, self.kernel)
        fields: Any = window.fields
        call = conv.Conv(x, weight, *fields)
        call.bias, call.activation = self.optional(self.bias, self.out_channels), self.activation
        call.residual = call.outputs()[0].empty(x) if self.residual else None
        return call


class RmsNorm(Named, frozen=True, tag="rms_norm"):
    n: Size
    eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-6

    def __call__(self, size: int) -> Operator:
        x, weight = self.tensor(size, self.n), self.tensor(self.n)
        return norms.Norm(x, weight, None, None, self.eps, False, None)


class LayerNorm(Named, frozen=True, tag="layer_norm"):
    n: Size
    eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-5

    def __call__(self, size: int) -> Operator:
        x, weight = self.tensor(size, self.n), self.tensor(self.n)
        return norms.Norm(x, weight, weight, None, self.eps, True, None)


OPERATORS: dict[Any, type[Named]] = {x.__struct_config__.tag: x for x in Named.__subclasses__()}


def parse(text: str) -> Named:
    """Read an operator's name and then its settings. A pair is written `3x3`."""
    name, *words = text.split() or [""]
    if name not in OPERATORS:
        raise ValueError(f"there is no operator {name!r}: choose from {', '.join(OPERATORS)}")
    settings: dict[str, Any] = {}
    for key, equals, value in (word.partition("=") for word in words):
        if key in settings:
            raise ValueError(f"{text!r} gives {key} twice")
        is_pair = value.replace("x", "", 1).isdecimal() and "x" in value
        settings[key] = value.split("x") if is_pair else value if equals else True
    try:
        return msgspec.convert(settings, OPERATORS[name], strict=False)
    except msgspec.ValidationError as error:
        fields = ", ".join(OPERATORS[name].__struct_fields__)
        raise ValueError(f"{text!r} is not valid ({error}): {name} takes {fields}") from None
