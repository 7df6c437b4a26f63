"""Run one of the library's calls in the emulator, through its own plan and launcher."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cutegemm.emulator import DslFunction, Run
from cutegemm.kernels.attention.plan import Plans
from cutegemm.kernels.gemm.plan import Plan
from cutegemm.ops.attention_call import AttentionCall
from cutegemm.ops.operator import Launch, Operator
from cutegemm.ops.packed_linear import Unpack
from cutegemm.ops.product import Product
from cutegemm.ops.token_losses import TokenLosses
from cutegemm.runtime.compiler import ENTRY, Binaries
from cutegemm.runtime.device import H100_SXM, MAX_CLUSTER, Device

UNWRITTEN = 0xFF  # a run of these bytes is a NaN in every floating-point type


def small_gpu(sms: int) -> Device:
    """An H100 with so few SMs that on a small problem each block takes several tiles."""
    return replace(H100_SXM, sms=sms, clusters=tuple(sms // i for i in range(1, MAX_CLUSTER + 1)))


class _Addressed(TorchFunctionMode):
    """Collects the tensors whose addresses a launcher takes, its temporaries included."""

    def __init__(self, named: dict[str, Tensor]) -> None:
        super().__init__()
        self.tensors = dict(named)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.data_ptr and not any(args[0] is x for x in self.tensors.values()):
            self.tensors[f"temporary {len(self.tensors)}"] = args[0]
        return func(*args, **(kwargs or {}))


def emulate_product(
    call: Product, plan: Plan, *binaries: Binaries
) -> tuple[list[Tensor], list[Run]]:
    """The outputs of a call on CPU tensors, and a run for each time that it enters the host code.

    `binaries` are those of `plan.spec.kernel`, and of the kernel that copies the operands if the
    call has one. Raises an `emulator.Fault`.
    """

    def make_launcher(kernels: list) -> Launch:
        substitutes = dict(zip(("kernel", "copier"), kernels, strict=False))
        return call.launcher(plan, allocate=_allocate, **substitutes)

    return _emulate(call, [*binaries], make_launcher)


def emulate_attention(
    call: AttentionCall, plans: Plans, binaries: list[Binaries]
) -> tuple[list[Tensor], list[Run]]:
    """As `emulate_product`, with a plan and its binaries for each pass."""
    return _emulate(
        call, binaries, lambda kernels: call.launcher(plans, kernels=kernels, allocate=_allocate)
    )


def emulate_plain(call: TokenLosses | Unpack, binaries: Binaries) -> tuple[list[Tensor], list[Run]]:
    """As `emulate_product`, for a call that has one kernel whatever the GPU."""
    plan: Any = call.plan(H100_SXM)
    return _emulate(call, [binaries], lambda kernels: call.launcher(plan, *kernels))


def _emulate(
    call: Operator, binaries: list[Binaries], make_launcher: Callable[[list], Launch]
) -> tuple[list[Tensor], list[Run]]:
    outs = [_allocate(*output) for output in call.outputs()] if call.out is None else [call.out]
    seen = _Addressed(dict(call.tensors()) | {f"output {i}": out for i, out in enumerate(outs)})
    runs = []

    def kernel(compiled: Binaries) -> Callable[..., None]:
        function = DslFunction(compiled.object_file, ENTRY, compiled.ptx)
        return lambda *arguments: runs.append(function(*arguments, tensors=seen.tensors))

    launch = make_launcher([kernel(each) for each in binaries])
    with seen:
        call.run(launch, outs, 0)
    return outs, runs


def _allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype)
    torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(UNWRITTEN)
    return tensor
