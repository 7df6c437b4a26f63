"""What the operators of the GEMM family share: checks, shapes, planning and the launch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from cutegemm.kernels.gemm import terms
from cutegemm.kernels.gemm.launch import Launcher
from cutegemm.kernels.gemm.lowering import MAX_EXTENT
from cutegemm.kernels.gemm.plan import Choice, Plan, spec_for
from cutegemm.kernels.gemm.planner.ranking import choose_plan, rank
from cutegemm.kernels.gemm.planner.table import Family, table_in_use
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.kernels.gemm.signature import Signature
from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.kernels.gemm.terms import Term
from cutegemm.kernels.parts.hardware import dtype_name
from cutegemm.ops.alignment import example
from cutegemm.ops.operator import Operator, Output
from cutegemm.runtime.device import Device

INPUT_DTYPES = (torch.float16, torch.bfloat16)
DTYPES = (*INPUT_DTYPES, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
NARROW_DTYPES = (*FP8_DTYPES, torch.int8)

Shape = tuple[Any, ...]


@dataclass(slots=True, kw_only=True)
class Product(Operator):
    transposed: ClassVar[bool] = False  # whether b is given as (N, K)
    roles: ClassVar[dict[str, str]] = {}  # the kernel's name for a field, where it is another

    def problems(self, out: Tensor) -> list[Problem]:
        """Lower the call. `out` may be a meta tensor."""
        raise NotImplementedError

    def plan(self, device: Device, choice: Choice | None = None) -> Plan:
        """The tuner and the tests bring their own `choice`."""
        return choose_plan(self._lowered(), device, choice)

    def _lowered(self) -> list[Problem]:
        if self.out is not None:
            return self.problems(self.out)
        return self.problems(self.outputs()[0].empty(next(self.tensors())[1], "meta"))

    def kernels(self, device: Device) -> list:
        plan = self.plan(device)
        return [plan.spec.kernel, *filter(None, [plan.float_copy])]

    def candidates(self, device: Device) -> list:
        chosen = self.kernels(device)
        if chosen[0].signature.packing:  # its tile follows from the rows alone
            return chosen
        return [*chosen, *(x for problem in self._lowered() for x in _listed(problem, device))]

    def launcher(self, plan: Plan, **substitutes: Any) -> Launcher:
        names = [self.roles.get(field.name, field.name) for field in self.parameters()]
        return Launcher(plan, names, self.transposed, **substitutes)

    def setting(self) -> Callable[[], bool] | None:
        return allows_tf32 if next(self.tensors())[1].dtype == torch.float32 else None

    def splits_floats(self) -> bool:
        """Whether the operands are float32, and have to be multiplied at its full accuracy."""
        return self.setting() is not None and not allows_tf32()

    def extents(self) -> tuple:
        return *self.outputs()[0].shape[-2:], next(self.tensors())[1].shape[-1]

    def result(self, shape: Shape, out_dtype: torch.dtype | None, default: torch.dtype) -> Output:
        return Output.row_major(
            shape, out_dtype or (default if self.out is None else self.out.dtype)
        )

    def check_operands(
        self, *fields: str, advice: str = "call scaled_gemm", dtypes: tuple = INPUT_DTYPES
    ) -> None:
        """Check operands that are not quantised. `advice` is for a user who passed 8-bit ones."""
        (first, like), *_ = operands = [(self.say(x), getattr(self, x)) for x in fields]
        for name, tensor in operands:
            if tensor.dtype not in dtypes:
                *others, last = map(dtype_name, dtypes)
                raise TypeError(
                    f"{name} is {tensor.dtype}, and only {', '.join(others)} and {last} are "
                    f"multiplied: pass {name}.bfloat16() or {name}.half()"
                    + (f", or {advice}" if tensor.dtype in NARROW_DTYPES else "")
                )
            if tensor.dtype != like.dtype:
                raise TypeError(
                    f"{first} is {like.dtype} but {name} is {tensor.dtype}: "
                    f"pass {name}.to({first}.dtype)"
                )

    def check_shapes(self, left: str, right: str) -> None:
        """Check two operands as `torch.matmul` does or, if b is transposed, as `F.linear` does."""
        (x, a), (y, b) = ((self.say(f), tuple(getattr(self, f).shape)) for f in (left, right))
        for name, shape in ((x, a), (y, b)):
            if not shape:
                raise ValueError(f"{name} is a scalar: pass a tensor of at least one dimension")
            if max(shape) > MAX_EXTENT:
                raise ValueError(
                    f"{name} has shape {shape}: cut it into parts of at most {MAX_EXTENT}"
                )
        if self.transposed and len(b) > 2:
            raise ValueError(f"{y} has shape {b}: pass one matrix, or call gemm for a batch")
        both = f"{x} has shape {a} and {y} has {b}"
        if a[-1] != b[-1 if self.transposed or len(b) == 1 else -2]:
            wanted = f"(N, {a[-1]})" if self.transposed else f"(..., {a[-1]}, N)"
            raise ValueError(f"{both}, so they disagree on K: {y} must be {wanted}")
        if any(i != j and 1 not in (i, j) for i, j in zip(a[-3::-1], b[-3::-1], strict=False)):
            raise ValueError(f"{both}, whose batches do not broadcast: make each size equal, or 1")

    def check_result(self, out_dtype: Any, *loaded: str, own_shape: Shape = ()) -> None:
        """Check `out`, `out_dtype` and the fields that the epilogue loads against the result.

        `own_shape` is the result's without its padding, if it has any.
        """
        tensors = {self.say(name): x for name, x in self.tensors() if name in (*loaded, "out")}
        dtypes = {name: x.dtype for name, x in tensors.items()} | {"out_dtype": out_dtype}
        for name, dtype in dtypes.items():
            if dtype is not None and dtype not in DTYPES:
                raise TypeError(f"{name} is {dtype!r}: use one of {', '.join(map(str, DTYPES))}")
        shape, _, dtype = self.outputs()[0]
        shape = own_shape or shape
        if (out := tensors.pop("out", None)) is not None:
            if out.dtype != dtype:
                raise TypeError(f"out is {out.dtype} but out_dtype is {dtype}: leave out_dtype out")
            if out.shape != shape:
                raise ValueError(
                    f"out has shape {tuple(out.shape)} but the result has {shape}: "
                    "pass an out of that shape, or none"
                )
        for name, x in tensors.items():
            if not broadcasts(x, shape):
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}, which does not broadcast to the result's "
                    f"{shape}: give it that shape, or shape {shape[-1:]}"
                )


_lists: dict[tuple[Signature, Device], list[KernelSpec]] = {}


def _listed(problem: Problem, device: Device) -> list[KernelSpec]:
    """List the kernels that the planner or the tuning table may give this kind of product."""
    signature = problem.signature()

    def kernels(choices: Iterable[Choice]) -> list[KernelSpec]:
        return [*dict.fromkeys(spec_for(signature, x.config, x.swapped).kernel for x in choices)]

    if (signature, device) not in _lists:
        _lists[signature, device] = kernels(each.choice for each in rank(problem, device))
    tuned = table_in_use(device).spans.get(Family.of(problem), ())
    return _lists[signature, device] + kernels(span.choice for span in tuned)


def allows_tf32() -> bool:
    """Read torch's setting, which every way of making it changes."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def broadcasts(x: Tensor, shape: Shape) -> bool:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    return x.dim() <= len(shape) and all(own in (1, size) for own, size in pairs)


def matmul_shape(a: Shape, b: Shape) -> Shape:
    """Return the shape of `torch.matmul`'s result, with no guard on a symbolic size."""
    rank = max(len(a), len(b), 2) - 2
    batches = [(1,) * (rank - len(x[:-2])) + tuple(x[:-2]) for x in (a, b)]
    batch = (j if example(i) == 1 else i for i, j in zip(*batches, strict=True))
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def activation_terms(
    activation: str | None, saves: bool = False, gated: bool = False
) -> list[Term]:
    """List an activation, after the terms that save what its gradient needs."""
    function, _, derivative = (activation or "").partition("\n")
    if saves and derivative:
        return [terms.Differentiated(function, derivative, gated)]
    saving = [terms.Save(), terms.SaveUp()][: saves * (1 + gated)]
    return [*saving, terms.Activation(function)] if function else saving


def wide(x: Tensor) -> Tensor:
    """Convert to the type in which references compute: float32, unless it is wider already."""
    return x if x.dtype == torch.float64 else x.float()
