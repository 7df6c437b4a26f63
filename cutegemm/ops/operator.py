"""What an operator declares. define.py derives all the rest from it."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from cutegemm.ops.splits import Split
from cutegemm.runtime.device import Device

# It takes the arguments; they and the outputs, with addresses for the tensors; and a stream.
Launch = Callable[[Sequence[Any], list[Any], int], None]


class Output(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype

    @staticmethod
    def row_major(shape: Sequence[Any], dtype: torch.dtype, pitch: Any = None) -> "Output":
        """`pitch` is the rows' stride, where that is not their length."""
        strides, step = [], 1
        for size in reversed(shape if pitch is None else (*shape[:-1], pitch)):
            strides.append(step)
            step *= max(size, 1) if isinstance(size, int) else size
        return Output(tuple(shape), tuple(reversed(strides)), dtype)

    def empty(self, like: Tensor, device: str | None = None) -> Tensor:
        return like.new_empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


@dataclass(slots=True, kw_only=True)
class Operator:
    """One call. A subclass is a dataclass whose fields are the custom op's arguments, in order.

    The fields' types make the schema, and the key of a repeated call: a tensor counts by its
    layout, a float only by whether it is zero, and anything else by its value.
    """

    name: ClassVar[Any]  # of the custom op, or None for a step that only other operators take
    results: ClassVar[Any] = 1  # how many, or None for a list whose length depends on the call
    composite: ClassVar[bool] = False  # whether `reference` calls other operators, on any device
    has_out: ClassVar[bool] = False  # whether there is an op `name`_out
    saved_outputs: ClassVar[int] = 0  # if any, there is an op `name`_keeping that also returns them
    any_layout: ClassVar[bool] = False  # whether Inductor may choose the arguments' strides
    spoken: ClassVar[dict[str, str]] = {}  # the user's name for a field, where it is another
    may_be_out: ClassVar[tuple[str, ...]] = ()  # the arguments that can be updated in place
    # An operator with no custom op of its own is a function of other operators, to a tracer.
    decompose: ClassVar[Callable[..., Any] | None] = None

    out: Tensor | None = None
    saves: bool = False  # whether the saved outputs are wanted

    def check(self) -> None:
        """Raise on whatever is wrong on any machine. The tensors are known to be dense tensors."""
        raise NotImplementedError

    def outputs(self) -> list[Output]:
        """Lay the results out. Sizes may be symbolic, and none may be guarded on."""
        raise NotImplementedError

    def reference(self) -> list[Tensor]:
        """Compute the results in plain torch. Copying them to the outputs rounds them."""
        raise NotImplementedError

    def plan(self, device: Device) -> Any:
        """Plan a call whose results are not empty, without launching it. Meta tensors will do."""
        raise NotImplementedError

    def kernels(self, device: Device) -> list:
        """List the specs that a call whose results are not empty has to compile."""
        return [self.plan(device).spec]

    def candidates(self, device: Device) -> list:
        """List the specs among which a cost model chooses, if one does. No size is in them."""
        return self.kernels(device)

    def launcher(self, plan: Any) -> Launch:
        raise NotImplementedError

    def setting(self) -> Callable[[], Any] | None:
        """Return what reads a global setting on which the plan depends, if there is one."""
        return None

    def extents(self) -> tuple:
        """Return the sizes by which the backend's report names a call of matrices: M, N and K."""
        raise NotImplementedError

    def flops(self) -> int:
        return 0

    def autocast(self) -> tuple[str, ...]:
        """Name the arguments that autocast lowers."""
        return ()

    def splits(self) -> Iterable[Split]:
        """List the ways for ranks to share a call on DTensors. With none, each computes it all."""
        return ()

    def unfused(self) -> Tensor:
        """Compute the result on DTensors, with the epilogue in torch after the ranks' sum."""
        raise NotImplementedError

    def as_aten(self) -> tuple | None:
        """Return torch's own op for this work, and its arguments, for checkpointing's policies."""
        return None

    def needs_saved_outputs(self) -> bool:
        """Whether `backward` reads the saved outputs. Raise if the call has no gradient."""
        refuse_gradient(self.name)

    def save(self, ctx: Any, needs: Any, outputs: list[Tensor]) -> None:
        """Leave what `backward` reads. `needs` is a call whose fields say which get gradients."""
        raise NotImplementedError

    @classmethod
    def backward(cls, ctx: Any, needs: Any, *grads: Any) -> dict[str, Tensor | None]:
        """Return gradients by their fields' names. An unused saved output's gradient is None."""
        raise NotImplementedError

    def run(self, launch: Launch, outs: list[Tensor], stream: int) -> None:
        """Launch this call by a plan of the caller's own, as the tuner and the emulator do."""
        arguments = self.arguments()
        values = [x.data_ptr() if isinstance(x, Tensor) else x for x in (*arguments, *outs)]
        launch(arguments, values, stream)

    def arguments(self) -> tuple:
        return tuple(getattr(self, field.name) for field in self.parameters())

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Yield each tensor that is passed or required, by its field's name. `out` comes last."""
        for field in (*self.parameters(), self.__dataclass_fields__["out"]):
            value = getattr(self, field.name)
            if field.type is Tensor or (field.type == Tensor | None and value is not None):
                yield field.name, value

    def read_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors() if name != "out"}

    def say(self, field: str) -> str:
        return self.spoken.get(field, field)

    @classmethod
    def parameters(cls) -> list[dataclasses.Field]:
        return [field for field in dataclasses.fields(cls) if not field.kw_only]

    def validate(self) -> None:
        """Make all the checks that need no memory."""
        for name, tensor in self.tensors():
            check_tensor(self.say(name), tensor)
            if tensor.layout != torch.strided or tensor.is_nested:
                raise TypeError(f"{self.say(name)} is sparse or nested: pass a dense tensor")
        self.check()


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}: pass a torch.Tensor")


def as_scalar(name: str, value: Any) -> float:
    """A tensor is refused, since reading it would make the host wait for the GPU."""
    if not isinstance(value, (float, int)):
        if isinstance(value, (Tensor, complex)) or not hasattr(value, "__float__"):
            raise TypeError(f"{name} is a {type(value).__name__}: pass a real Python number")
    return float(value)


def refuse_gradient(what: str, to_train: str = "multiply in float16 or bfloat16") -> NoReturn:
    raise RuntimeError(
        f"An input requires a gradient, and {what} has none. To train, {to_train}. "
        "Otherwise call it under torch.no_grad(), or detach its inputs."
    )
