"""Note 02's figures, drawn from the kernel's own atom and types by `make figures`."""

import math

import torch
from cutedsl_mixed_precision_gemm import thread_maps
from mixed_precision_gemm import NOTE

from cutegemm.lab import draw
from cutegemm.lab.note import TYPE_NAMES


def bit_fields() -> draw.Panel:
    rows = []
    for dtype in TYPE_NAMES:
        info = torch.finfo(dtype)
        fraction = round(-math.log2(info.eps))
        exponent = info.bits - 1 - fraction
        row = [draw.Cell("±", 3)] + [draw.Cell(f"{exponent} exponent", 1)] * exponent
        row += [draw.Cell(f"{fraction} fraction" if fraction > 2 else f"{fraction}", 0)] * fraction
        rows.append(row + [draw.Cell()] * (32 - info.bits))
    return draw.grid(
        rows,
        title="Exponent bits buy range, fraction bits precision",
        row_labels=list(TYPE_NAMES.values()),
        column_labels=(),
        merge=True,
        cell_size=(23, 22),
    )


def figures() -> dict[str, draw.Panel]:
    a, b, _ = thread_maps(NOTE.cases[-1])
    return {
        "types": bit_fields(),
        "fp8-fragments": draw.beside(
            draw.thread_map(a, title="A (M, K), e4m3", values=False, mark=5),
            draw.thread_map(b, title="B (N, K), e5m2", values=False, mark=5),
        ),
    }
