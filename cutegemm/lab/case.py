"""What the scaffolding asks of an operator. A note that is no GEMM implements these two classes."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

from cutegemm.bench.timer import Call, cold_copies

Setting = bool | int | str | torch.dtype
Field = tuple[type, int | float | None]  # a member of a C struct: its ctypes type and its value

SEED = 9527
ALIGNMENT = 16  # bytes, of every tensor
TYPE_NAMES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}

_Case = TypeVar("_Case", bound="BaseCase")
_Tensors = TypeVar("_Tensors", bound="Tensors")


@dataclass(frozen=True, eq=False)
class Symbol:
    """An extent that is known only at run time. Tensors that share a Symbol share its value."""

    multiple_of: int = 1


class Placeholder(NamedTuple):
    """A row-major tensor's type and shape, with no data."""

    dtype: torch.dtype
    shape: tuple[int | Symbol, ...]


class Peer(NamedTuple):
    """What a kernel is timed against: a name, and one call for each copy of the operands."""

    name: str
    calls: list[Call]


@dataclass(frozen=True)
class Tensors(ABC):
    """An operator's tensors, as the fields of a subclass. The one that is checked is `out`."""

    SCRATCH: ClassVar[tuple[str, ...]] = ()  # the fields that a launch writes before it reads them

    @property
    @abstractmethod
    def extents(self) -> tuple[int, ...]:
        """The shape of the case that these tensors are for."""

    def cold_walk(self: _Tensors) -> list[_Tensors]:
        """Enough copies that a walk through them finds none in the L2 cache. They share scratch."""
        tensors = {
            name: tensor
            for name, tensor in vars(self).items()
            if tensor is not None and name not in self.SCRATCH
        }
        copies = cold_copies(sum(tensor.nbytes for tensor in tensors.values()))
        return [
            replace(self, **{name: tensor.clone() for name, tensor in tensors.items()})
            for _ in range(copies)
        ]


class BaseCase(ABC):
    """One problem for an operator. A subclass is a frozen dataclass that validates itself."""

    EXTENTS: ClassVar[tuple[str, ...]]  # the names of `shape`'s numbers, in reports and `--shape`

    # A subclass has these as fields.
    dtype: torch.dtype
    settings: Mapping[str, Setting]  # this case's own values for the note's flags
    tolerance: float  # the relative L2 error below which the case passes

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """One number for each of EXTENTS."""

    @abstractmethod
    def resized(self: _Case, *shape: int) -> _Case:
        """The same case at another shape."""

    @property
    @abstractmethod
    def traits(self) -> list[str]:
        """What a report says of the case beyond its shape, such as its types."""

    @property
    @abstractmethod
    def flops(self) -> int:
        """The arithmetic of the case's products, which a time is divided into."""

    @property
    def uses_tensor_cores(self) -> bool:
        """Whether the tensor cores must do that arithmetic."""
        return self.flops > 0

    @property
    def floor_bytes(self) -> int:
        """The bytes that a memory-bound case must read and write. A copy of as many is timed."""
        return 0

    @abstractmethod
    def operands(self, device: str) -> Any:
        """The case's `Tensors`, with the inputs filled in."""

    @abstractmethod
    def reference(self, x: Any) -> torch.Tensor:
        """What `x.out` should hold after a launch."""

    @abstractmethod
    def peer(self, walk: Sequence[Any]) -> Peer:
        """The same work done by torch."""

    @property
    @abstractmethod
    def constants(self) -> Mapping[str, Setting | None]:
        """What is compiled in: macros in C++, and `Constexpr` parameters in the DSL."""

    @property
    def scalars(self) -> Mapping[str, int | float]:
        """The 32-bit numbers that a launch is given beside the tensors and their extents."""
        return {}

    @abstractmethod
    def placeholders(self, dynamic: bool) -> Mapping[str, Placeholder | None]:
        """The tensors that a DSL port is compiled for: of any shape if `dynamic`, else of this."""

    def cpp_fields(self, x: Any, stream: int, sm_count: int) -> list[Field]:
        """The struct that a C++ `launch` takes: tensors, stream, extents, SMs and scalars."""
        scalars = self.scalars.values()
        return [
            *map(pointer_field, vars(x).values()),
            (ctypes.c_void_p, stream),
            *((ctypes.c_int, number) for number in (*x.extents, sm_count)),
            *((ctypes.c_float if isinstance(s, float) else ctypes.c_int, s) for s in scalars),
        ]

    @property
    def launches(self) -> int:
        """How many kernels the case launches."""
        return 1

    @property
    def most_elements(self) -> int:
        """The size of the largest tensor."""
        shapes = [each.shape for each in self.placeholders(dynamic=False).values() if each]
        return max(math.prod(n for n in shape if isinstance(n, int)) for shape in shapes)

    @property
    def title(self) -> str:
        """The shape, as in "M=16, N=8, K=8"."""
        return ", ".join(f"{name}={n}" for name, n in zip(self.EXTENTS, self.shape, strict=True))


def pointer_field(tensor: torch.Tensor | None) -> Field:
    return ctypes.c_void_p, None if tensor is None else tensor.data_ptr()


def normal_source(device: str) -> Callable[..., torch.Tensor]:
    """`normal(dtype, *shape, scale=1.0)`. It draws on the CPU, so all GPUs get the same inputs."""
    generator = torch.Generator().manual_seed(SEED)

    def normal(dtype: torch.dtype, *shape: int, scale: float = 1.0) -> torch.Tensor:
        return (torch.randn(shape, generator=generator) * scale).to(dtype).to(device)

    return normal
