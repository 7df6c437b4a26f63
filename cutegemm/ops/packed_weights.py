"""Takes codes and scales to the kernel's layout and back, in torch: see kernels/gemm/packing.py."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cutegemm.kernels.gemm.packing import BLOCK_DEPTH, BLOCK_ROWS, TABLES, Packing

# A block's row is (WARP, HALF, QUAD), and its column (VECTOR, SLICE, EIGHT, LANE, TWO). A slice is
# one wgmma's 16 of K, and a vector is 16 bytes of one thread.
BAND, WARP, HALF, QUAD, BLOCK, VECTOR, SLICE, EIGHT, LANE, TWO = range(10)


def pack(codes: Tensor, scales: Tensor, zeros: Tensor | None, packing: Packing) -> Tensor:
    """Return uint8 of `packing.shape(N, K)`, after any leading dimensions.

    Args:
        codes: (..., N, K) uint8: unsigned integers, indices of a table, or the bits of FP8.
        scales: (..., N, ⌈K / packing.group⌉), of the type that `Packing` names.
        zeros: Integers of the same shape, if the packing has them.
    """
    *leading, rows, depth = codes.shape
    if not codes.numel():
        raise ValueError(f"codes has shape {tuple(codes.shape)}: an empty weight cannot be packed")
    bands, blocks, _ = packing.shape(rows, depth)

    def padded(x: Tensor, columns: int) -> Tensor:
        return F.pad(x, (0, blocks * columns - x.shape[-1], 0, bands * BLOCK_ROWS - rows))

    order, groups = _code_order(packing), BLOCK_DEPTH // packing.group
    cut = padded(codes, BLOCK_DEPTH).reshape(-1, *_code_modes(packing, blocks)[1:])
    laid = cut.permute(order).reshape(*leading, bands, blocks, BLOCK_ROWS * BLOCK_DEPTH)
    if packing.bits == 4:
        laid = laid[..., ::2] | laid[..., 1::2] << 4
    numbers = torch.stack([scales] if zeros is None else [scales, zeros.to(scales.dtype)])
    # (KIND, BAND, WARP, HALF, QUAD, BLOCK, GROUP), and in a block (GROUP, WARP, QUAD, KIND, HALF)
    numbers = padded(numbers, groups).reshape(len(numbers), -1, 4, 2, 8, blocks, groups)
    numbers = numbers.permute(1, 5, 6, 2, 4, 0, 3).contiguous().view(torch.uint8)
    return torch.cat([laid, numbers.view(*leading, bands, blocks, -1)], -1)


def unpack(
    packed: Tensor, packing: Packing, rows: int, depth: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Undo `pack`. `dtype` is the activations'. The zero points come back as uint8."""
    *leading, bands, blocks, _ = packed.shape
    laid, order = packed[..., : packing.code_bytes], _code_order(packing)
    if packing.bits == 4:
        laid = torch.stack([laid & 15, laid >> 4], -1)
    modes = _code_modes(packing, blocks)
    cut = laid.reshape([modes[i] for i in order]).permute([*map(order.index, range(len(order)))])
    codes = cut.reshape(*leading, bands * BLOCK_ROWS, blocks * BLOCK_DEPTH)[..., :rows, :depth]

    groups, kinds = BLOCK_DEPTH // packing.group, 1 + packing.zeros
    numbers = packed[..., packing.code_bytes :].contiguous()
    numbers = numbers.view(dtype if packing.bits == 4 else torch.float32)
    numbers = numbers.view(-1, blocks, groups, 4, 8, kinds, 2).permute(5, 0, 3, 6, 4, 1, 2)
    numbers = numbers.reshape(kinds, *leading, bands * BLOCK_ROWS, blocks * groups)
    scales, *zeros = numbers[..., :rows, : -(-depth // packing.group)]
    return codes, scales, zeros[0].to(torch.uint8) if zeros else None


def dequantize(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, packing: Packing, dtype: torch.dtype
) -> Tensor:
    """Compute the very bits that the kernel multiplies by."""

    def spread(x: Tensor) -> Tensor:
        return x.float().repeat_interleave(packing.group, -1)[..., : codes.shape[-1]]

    if packing.code in TABLES:
        values = codes.new_tensor(TABLES[packing.code], dtype=dtype).float()[codes.int()]
    elif packing.code == "fp8":
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        values = codes.float() - (2 ** (packing.bits - 1) if zeros is None else spread(zeros))
    return (values * spread(scales)).to(dtype)


def _code_modes(packing: Packing, blocks: int) -> tuple[int, ...]:
    vectors = packing.bits // 2
    return -1, 4, 2, 8, blocks, vectors, 8 // vectors, 2, 4, 2


def _code_order(packing: Packing) -> tuple[int, ...]:
    """A register holds TWO. One mask takes both from a word of int4, if they are 16 bits apart."""
    word = (TWO, EIGHT, HALF) if packing.code == "int4" else (EIGHT, HALF, TWO)
    return BAND, BLOCK, VECTOR, WARP, QUAD, LANE, SLICE, *word
