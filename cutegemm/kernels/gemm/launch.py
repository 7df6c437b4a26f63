"""Launches a planned product."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutegemm import torch_private
from cutegemm.kernels.gemm.lowering import ZEROS
from cutegemm.kernels.gemm.plan import Plan
from cutegemm.kernels.gemm.problem import Layout, Operand
from cutegemm.kernels.gemm.signature import JOINED
from cutegemm.kernels.parts.hardware import ITEM_BYTES
from cutegemm.runtime.cache import Kernel, as_argument, load_kernel


class Launcher:
    """A compiled kernel with its launch arguments. Calls differ in pointers and scalars."""

    def __init__(
        self,
        plan: Plan,
        names: Sequence[str],
        transposed: bool,
        kernel: Kernel | None = None,
        allocate: Callable[..., Tensor] | None = None,
        copier: Kernel | None = None,
    ) -> None:
        """`names` says what `lower` called each of the call's arguments.

        `transposed` says that `lower` was given the transposes of b and `up`. The emulator brings
        its own `kernel` and `copier`, and its own way to `allocate` the workspace.
        """
        problem, spec = plan.problem.swapped() if plan.swapped else plan.problem, plan.spec
        self._kernel, self._allocate = kernel or load_kernel(spec.kernel), allocate
        self._geometry = as_argument(plan.geometry)
        self._scratch = (plan.workspace_bytes, plan.partial_bytes) if spec.has_scratch else None

        # In the order of `spec.addresses`. A gated product's two weights are laid out alike.
        inputs = [problem.a, problem.b]
        if spec.signature.gated:
            weight = problem.a if spec.signature.packing else problem.b
            inputs.append(weight._replace(name="up") if weight.name == "b" else weight)
        inputs += (*problem.loads, *problem.block_scales, *problem.tail)
        if problem.tail and spec.signature.gated:
            inputs.append(problem.tail[1]._replace(name="up2"))
        positions = [0 if x.name == "zeros" else names.index(x.name) for x in inputs]
        copier = (copier or load_kernel(plan.float_copy)) if plan.float_copy else None
        makers = (
            _stand_in(x, transposed and x.name.rstrip("2") in ("b", "up"), copier) for x in inputs
        )
        self._stand_ins = {i: make for i, make in zip(positions, makers, strict=True) if make}
        for name in ("offs", "rows")[: bool(problem.groups) + problem.gathers]:
            positions.append(names.index(name))
            self._stand_ins[positions[-1]] = lambda indices, stream: indices.contiguous()
        for name in ("b", "bias")[: len(spec.joined_names)]:
            positions += (names.index(f"{name}{i}") for i in range(1, JOINED))
        results = spec.signature.outputs + bool(spec.signature.reduces) + 2 * spec.has_scratch
        positions += range(len(names), len(names) + results)
        self._pick = operator.itemgetter(*positions, *map(names.index, problem.scalars))

        operands = [*inputs, *[problem.out] * spec.signature.outputs]
        self._offsets = [
            [_offset(operand, index) for operand in operands]
            for index in itertools.product(*map(range, problem.outer))
            if index
        ]

    def __call__(self, arguments: Sequence[Any], values: list[Any], stream: int) -> None:
        # Temporaries come from torch's allocator, which orders their reuse by stream and graph.
        if self._stand_ins:
            temporaries = {i: make(arguments[i], stream) for i, make in self._stand_ins.items()}
            for i, tensor in temporaries.items():
                values[i] = tensor.data_ptr()
        if self._scratch:
            size, list_offset = self._scratch
            allocate = self._allocate or torch_private.allocate_on_gpu
            scratch = allocate((size,), (1,), torch.uint8) if size else None
            start = 0 if scratch is None else scratch.data_ptr()
            values += start, start + list_offset
        picked = self._pick(values)
        if not self._offsets:
            return self._kernel(picked, self._geometry, stream)
        for offsets in self._offsets:
            moved = (*map(operator.add, picked, offsets), *picked[len(offsets) :])
            self._kernel(moved, self._geometry, stream)


def _stand_in(
    operand: Operand, transposed: bool, copier: Kernel | None
) -> Callable[[Tensor, int], Tensor] | None:
    """Return what makes the tensor that the kernel reads, if that is not the argument itself."""
    if operand.name == "zeros":
        return lambda tensor, stream: tensor.new_zeros(ZEROS, dtype=torch.bfloat16)
    if (layout := operand.copy) is None:
        return None
    if copier and operand.name in ("a", "b", "up"):
        has_k_last = operand.name == "a" or len(layout[0]) == 1
        turns = not (has_k_last or transposed)
        pitch = (0, *layout[1])[-2 if has_k_last else -1]
        return lambda x, stream: _copy_floats(copier, x.mT if turns else x, layout, pitch, stream)
    return lambda x, stream: padded_copy(x.mT if transposed and x.dim() > 1 else x, layout)


def _copy_floats(copier: Kernel, tensor: Tensor, layout: Layout, pitch: int, stream: int) -> Tensor:
    """`tensor` has K last. The copy has only one matrix of an expanded batch."""
    if tensor.dim() != 2:
        shape = *layout[0][:-2], *tensor.shape[-2:]
        tensor = torch.atleast_2d(tensor.as_strided(shape, tensor.stride()))
        tensor = tensor.reshape(-1, *tensor.shape[-2:])
    shape, strides = (1, *tensor.shape)[-3:], (0, *tensor.stride())[-3:]
    size = shape[0] * shape[1] * pitch or layout[0][0] + -layout[0][0] % 4  # whole stores
    copy = tensor.new_empty(size)
    copier((tensor.data_ptr(), copy.data_ptr(), shape, strides, pitch), stream)
    return copy


def padded_copy(tensor: Tensor, layout: Layout) -> Tensor:
    return tensor.new_empty_strided(*layout).copy_(tensor.as_strided(layout[0], tensor.stride()))


def _offset(operand: Operand, index: tuple[int, ...]) -> int:
    return ITEM_BYTES[operand.dtype] * sum(map(operator.mul, index, operand.outer_strides))
