"""The layout in which a quantised weight is stored: a few plain tensors and a header in JSON."""

import json

import torch
import torch.nn.functional as F
from torch import Tensor

from cutegemm.kernels.parts.hardware import dtype_name
from cutegemm.quantized.formats import E4M3, Codes

VERSION = 1
PARTS = ("codes", "scales", "zeros", "column_groups")


def write(plain: Codes, transposed: bool) -> tuple[dict[str, Tensor], str]:
    header = {"version": VERSION, "format": plain.format, "group": plain.group}
    header |= {"depth": plain.codes.shape[-1], "dtype": dtype_name(plain.dtype)}
    codes = plain.codes.view(torch.uint8)
    if plain.format.endswith("4"):
        codes = F.pad(codes, (0, codes.shape[-1] % 2))
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    parts = zip(PARTS, (codes, plain.scales, plain.zeros, plain.column_groups), strict=True)
    dense = torch.contiguous_format  # a copy, since a view would be saved with all of its storage
    tensors = {name: x.clone(memory_format=dense) for name, x in parts if x is not None}
    return tensors, json.dumps(header | {"transposed": transposed})


def read(tensors: dict[str, Tensor], text: str) -> tuple[Codes, bool]:
    header = json.loads(text)
    if (version := header.get("version")) != VERSION:
        raise ValueError(
            f"a quantised weight is stored in version {version} of the layout, and this cutegemm "
            f"reads version {VERSION}: upgrade it"
        )
    codes, format = tensors["codes"], header["format"]
    codes = fields(codes, 4)[..., : header["depth"]] if format.endswith("4") else codes
    codes = codes.view(E4M3) if format == "fp8" else codes
    rest = format, header["group"], tensors.get("column_groups"), getattr(torch, header["dtype"])
    return Codes(codes, tensors["scales"], tensors.get("zeros"), *rest), header["transposed"]


def fields(words: Tensor, bits: int) -> Tensor:
    """Cut the integers of the last dimension into fields of 4 or 8 bits, the lowest first."""
    parts = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return parts if bits == 8 else torch.stack([parts & 15, parts >> 4], -1).flatten(-2)
