"""`QuantizedWeight`: a tensor that is a weight, and holds only its packed bytes.

Its products are in products.py, and the rest of what torch may ask of it in dispatch.py.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cutegemm import torch_private
from cutegemm.kernels.gemm.packing import Packing
from cutegemm.kernels.parts.hardware import ceil_div
from cutegemm.ops.encoded import Encoded
from cutegemm.ops.operator import Output, check_tensor
from cutegemm.ops.packed_linear import unpack_weight
from cutegemm.ops.packed_weights import pack, unpack
from cutegemm.quantized import dispatch, formats, products, stored
from cutegemm.quantized.formats import Codes


class Encoding(NamedTuple):
    """All of a weight but its memory. Reading these is cheaper than asking the tensor."""

    format: str
    group: int
    packing: str
    rows: int
    depth: int
    dtype: torch.dtype
    transposed: bool = False  # whether the tensor is (..., K, N)


class QuantizedWeight(Encoded):
    """A frozen weight of (N, K) or (G, N, K) in 4 or 8 bits. docs/quantized.md is its manual."""

    packed: Tensor
    order: Tensor | None  # packed column j is the weight's column `order[j]`
    encoding: Encoding

    linear, gemm, gated_linear = products.linear, products.gemm, products.gated_linear
    __torch_function__: Any = classmethod(dispatch.on_function)
    __torch_dispatch__: Any = classmethod(dispatch.on_operator)

    def __new__(cls, packed: Tensor, order: Tensor | None, encoding: Encoding) -> Any:
        dense = Output.row_major((*packed.shape[:-3], *encoding[3:5]), encoding.dtype)
        shape, strides = ((*x[:-2], x[-1], x[-2]) if encoding.transposed else x for x in dense[:2])
        return torch_private.make_wrapper_subclass(
            cls, shape, strides, dtype=encoding.dtype, device=packed.device
        )

    def __init__(self, packed: Tensor, order: Tensor | None, encoding: Encoding) -> None:
        self.packed, self.order, self.encoding = packed, order, encoding

    @staticmethod
    def from_codes(
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | int | None = None,
        format: str = "int4",
        group: int | None = None,
        column_groups: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> "QuantizedWeight":
        """The weight `(codes - zeros) * scales`, or the codes' values times the scales.

        Args:
            codes: (N, K) or (G, N, K) unsigned integers, or float8_e4m3fn for "fp8".
            scales: (N, K / group), after any G. In place of N it may have ⌈N / 128⌉ rows, or one.
            zeros: Integers of the scales' shape, or one. By default 8 for int4 and 128 for int8.
            format: "int4", "int8", "fp8", "nf4", "mxfp4" or "nvfp4".
            group: How many columns share a scale. Needed only if that does not divide K.
            column_groups: (K,), each column's group, as GPTQ's `g_idx`.
            dtype: The activations'. By default float16 if the scales are, and otherwise bfloat16.
        """
        return _packed(formats.checked(codes, scales, zeros, format, group, column_groups, dtype))

    @staticmethod
    def from_float(
        weight: Tensor,
        format: str = "int4",
        *,
        group: int | str | None = None,
        zeros: bool | None = None,
        dtype: torch.dtype | None = None,
    ) -> "QuantizedWeight":
        """Round each element of (N, K) or (G, N, K) to the nearest that the format has.

        Args:
            group: What shares a scale: a multiple of 16 columns, a "row", a "block" of 128 by 128,
                or the "tensor". Each format has a default.
            zeros: Whether integers get zero points. By default int4 does, and int8 does not.
            dtype: The activations', float16 or bfloat16. By default the weight's.
        """
        check_tensor("weight", weight)
        return _packed(
            formats.round_to_nearest(weight, format, group, zeros, dtype or weight.dtype)
        )

    def dequantize(self) -> Tensor:
        """Return an ordinary tensor with the very values that a product multiplies by."""
        _, _, packing, rows, depth, dtype, transposed = self.encoding
        values = unpack_weight(self.packed, packing, rows, depth, dtype)
        values = values.contiguous() if self.order is None else values[..., self.order.argsort()]
        return values.mT if transposed else values

    def to_codes(self) -> Codes:
        """Return the arguments of `from_codes`. They are of (N, K), even for its transpose."""
        format, group, text, rows, depth, dtype, _ = self.encoding
        packing, column_groups = Packing.parse(text), None
        codes, scales, zeros = unpack(self.packed, packing, rows, depth, dtype)
        if self.order is not None:
            places = self.order.argsort()
            codes, column_groups = codes[..., places], (places // group).int()
        step = ceil_div(group, packing.group)
        zeros = None if zeros is None else zeros[..., ::step]
        codes = codes.view(formats.E4M3) if format == "fp8" else codes
        return Codes(codes, scales[..., ::step], zeros, format, group, column_groups, dtype)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.packed.nbytes + (0 if self.order is None else self.order.nbytes)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedWeight({self.encoding.format} in groups of {self.encoding.group}, "
            f"shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"
        )

    def __reduce_ex__(self, protocol: Any) -> tuple:
        """A pickle holds the stored layout, so that it outlives the kernel's packing."""
        parts = stored.write(self.to_codes(), self.encoding.transposed)
        return from_stored, (*parts, isinstance(self, nn.Parameter))

    def _stable_hash_for_caching(self) -> str:
        """torch.compile's cache asks for this, by this name."""
        return repr(
            (self.encoding, self.shape, self.device, self.order is None, self.requires_grad)
        )

    def __tensor_flatten__(self) -> tuple[list[str], tuple]:
        return ["packed"] if self.order is None else ["packed", "order"], self.encoding

    @staticmethod
    def __tensor_unflatten__(inner: dict, encoding: tuple, *outer: Any) -> "QuantizedWeight":
        return QuantizedWeight(inner["packed"], inner.get("order"), Encoding(*encoding))


def _packed(plain: Codes) -> QuantizedWeight:
    codes, scales, zeros, format, group, column_groups, dtype = plain
    (rows, depth), order = codes.shape[-2:], None
    packing = formats.packing_of(format, group, depth, zeros is not None)
    codes = codes.view(torch.uint8)
    if column_groups is not None:
        order = column_groups.argsort(stable=True).int()
        codes = codes[..., order]
    own = torch.arange(0, depth, packing.group, device=codes.device) // group
    packed = pack(codes, scales[..., own], None if zeros is None else zeros[..., own], packing)
    return QuantizedWeight(packed, order, Encoding(format, group, str(packing), rows, depth, dtype))


def from_stored(tensors: dict[str, Tensor], header: str, is_parameter: bool = False) -> Tensor:
    """Undo `stored.write`. Pickles name this function, so it has to stay where it is."""
    plain, transposed = stored.read(tensors, header)
    weight: Tensor = QuantizedWeight.from_codes(*plain)
    weight = weight.mT.detach() if transposed else weight
    return nn.Parameter(weight, requires_grad=False) if is_parameter else weight


torch.serialization.add_safe_globals([from_stored])
