"""What torch's own functions do with a `QuantizedWeight`. All that is not listed here is refused.

No operator falls back to the dequantised values: a write to a view of those would be lost.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutegemm import torch_private
from cutegemm.kernels.gemm.packing import BLOCK_ROWS, Packing
from cutegemm.ops.encoded import Encoded
from cutegemm.ops.gemm import gemm
from cutegemm.quantized.formats import check_dtype
from cutegemm.quantized.products import linear
from cutegemm.torch_private import without_subclass_functions

aten = torch.ops.aten
MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
READ_ONLY = (
    "a QuantizedWeight can be overwritten only by another of the same format and shape. To change "
    "its values, change its dequantize() and make a new one with from_float"
)


def on_function(cls: type, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
    """Take a layer above autograd, in one call. `.data = ` never reaches the dispatcher."""
    kwargs = kwargs or {}
    with without_subclass_functions():
        if len(args) > 1 and isinstance(args[1], cls) and not isinstance(args[0], cls):
            x, weight = args[:2]
            if function is F.linear and not weight.encoding.transposed:
                return linear(weight, x, bias=args[2] if len(args) > 2 else kwargs.get("bias"))
            if function in MATMULS and weight.encoding.transposed and not kwargs:
                return linear(weight, x, True)
        if not torch.compiler.is_dynamo_compiling() and function == SET_DATA:
            return _set_data(*args)
        return function(*args, **kwargs)


def on_operator(cls: type, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if (handler := HANDLERS.get(operator)) is None:
        result = operator.decompose(*args, **kwargs)  # in inference mode they come undecomposed
    elif operator.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
        with torch.inference_mode(False):  # a view is an inference tensor only if its base is
            result = handler(*args, **kwargs)
    else:
        with torch.no_grad():
            result = handler(*args, **kwargs)
    if result is not NotImplemented:
        return result
    if torch_private.writes_an_argument(operator):
        raise RuntimeError(f"{operator} is refused: {READ_ONLY}")
    raise NotImplementedError(f"a QuantizedWeight has no such {operator}: use its dequantize()")


def _set_data(weight: Any, new: Any) -> None:
    if type(new) is not type(weight):
        raise RuntimeError(f"assigning to .data is refused: {READ_ONLY}")
    SET_DATA(weight, new)
    weight.packed, weight.order, weight.encoding = new.packed, new.order, new.encoding


def _mapped(weight: Any, function: Callable[[Tensor], Tensor], **changes: Any) -> Any:
    order = None if weight.order is None else function(weight.order)
    return type(weight)(function(weight.packed), order, weight.encoding._replace(**changes))


def _part(weight: Any, packed: Tensor, **changes: Any) -> Any:
    return type(weight)(packed, weight.order, weight.encoding._replace(**changes))


def _permute(weight: Any, dims: list[int]) -> Any:
    dims = [dim % weight.dim() for dim in dims]
    if sorted(dims) != [*range(weight.dim())] or any(dims[:-2]):
        return NotImplemented
    return _mapped(
        weight, aten.alias, transposed=weight.encoding.transposed ^ (dims[-2] > dims[-1])
    )


def _transpose(weight: Any, first: int = 0, second: int = 1) -> Any:
    dims = [*range(weight.dim())]
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(weight, dims)


def _view(weight: Any, shape: list[int]) -> Any:
    return _mapped(weight, aten.alias) if tuple(shape) == weight.shape else NotImplemented


def _select(weight: Any, dim: int, index: int) -> Any:
    is_matrix = weight.dim() == 3 and dim % 3 == 0
    return _part(weight, weight.packed[index]) if is_matrix else NotImplemented


def _slice(weight: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    """Rows can be cut where the packing's bands meet."""
    start, end, _ = slice(start, end).indices(rows := weight.encoding.rows)
    is_cut = step == 1 and start < end and start % BLOCK_ROWS == 0
    is_cut = is_cut and (end == rows or end % BLOCK_ROWS == 0)
    if not (is_cut and weight.dim() == 2 and dim % 2 == weight.encoding.transposed):
        return NotImplemented
    return _part(
        weight, weight.packed[start // BLOCK_ROWS : -(-end // BLOCK_ROWS)], rows=end - start
    )


def _split(weight: Any, size: int, dim: int = 0) -> list[Tensor]:
    return [aten.slice(weight, dim, i, i + size) for i in range(0, weight.shape[dim], size)]


def _clone(weight: Any, memory_format: Any = None) -> Any:
    if memory_format == torch.contiguous_format and not weight.is_contiguous():
        return NotImplemented
    return _mapped(weight, torch.clone)


def _to_copy(weight: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """Only 4-bit codes have scales of the weight's own type."""
    check_dtype(dtype := dtype or weight.dtype)
    packing, waits = Packing.parse(weight.encoding.packing), not options.get("non_blocking")
    if dtype == weight.dtype or packing.bits == 8:
        return _mapped(
            weight, lambda x: x.to(device, copy=True, non_blocking=not waits), dtype=dtype
        )
    codes, numbers = weight.packed.tensor_split([packing.code_bytes], -1)
    numbers = numbers.contiguous().view(weight.dtype).to(dtype).view(torch.uint8)
    converted = _part(weight, torch.cat([codes, numbers], -1), dtype=dtype)
    return _mapped(converted, lambda x: x.to(device))


def _copy(weight: Any, source: Any, non_blocking: bool = False) -> Any:
    if type(source) is not type(weight) or source.shape != weight.shape:
        return NotImplemented
    source = source.to(weight.dtype)
    if source.encoding != weight.encoding or (source.order is None) != (weight.order is None):
        return NotImplemented
    if weight.order is not None and not weight.order.equal(source.order.to(weight.device)):
        if weight.packed.nbytes != weight.packed.untyped_storage().nbytes():
            return NotImplemented  # the other parts of the weight have the same order
        weight.order.copy_(source.order)
    weight.packed.copy_(source.packed, non_blocking)
    return weight


def _mm(a: Any, b: Any, addend: Tensor | None = None) -> Any:
    """A product along N, which an input's gradient is, needs the weight in 16 bits."""
    if isinstance(a, Encoded):
        return NotImplemented if isinstance(b, Encoded) else _mm(b.T, a.T).T.contiguous()
    if not b.encoding.transposed:
        return gemm(a, b.dequantize(), c=addend)
    name = "bias" if addend is None or addend.dim() < 2 else "residual"
    return linear(b, a, True, **{name: addend})


def _addmm(addend: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    is_plain = alpha == beta == 1 and not any(isinstance(x, Encoded) for x in (addend, a))
    return _mm(a, b, addend) if is_plain else NotImplemented


HANDLERS: dict[Any, Callable] = {
    aten.detach.default: lambda weight: _mapped(weight, aten.detach),
    aten.alias.default: lambda weight: _mapped(weight, aten.alias),
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.view.default: _view,
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.clone.default: _clone,
    torch_private.to_copy.default: _to_copy,
    aten.copy_.default: _copy,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
}
