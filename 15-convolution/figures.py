"""Note 15's figures: the port's own layouts, and what its kernels gather in the emulator."""

from cutegemm import lab  # noqa: F401  # isort: skip (first, because it explains a missing DSL)

import itertools
import math

import torch
from conv_case import TILE_K, Conv
from convolution import NOTE, patch_shape
from cutedsl_convolution import KERNEL, Window, windows_layout

from cutegemm.lab import draw
from cutegemm.lab.capture import capture
from cutegemm.lab.emulation import emulate


def halo() -> draw.Panel:
    """The first tile's patch, with a smaller tile than the kernel's, and a thread's windows."""
    window, tile = Window(3, 3, 1, 1, 1), (4, 8)
    left, top = window.corner(0, 0)
    height, width = patch_shape(tile, (window.r, window.s), window.stride)
    right, bottom = window.corner(tile[1] - 1, tile[0] - 1)  # of the last window

    def cell(h: int, w: int) -> draw.Cell:
        if h >= top + height or w >= left + width:
            return draw.Cell()
        if w >= right + window.s or h >= bottom + window.r:
            return draw.Cell("spare", 7)
        if h < 0 or w < 0:
            return draw.Cell("0", 5)
        return draw.Cell("tile", 0) if h < tile[0] and w < tile[1] else draw.Cell("halo", 1)

    rows, columns = range(top, 7), range(left, 12)
    patch = draw.grid(
        [[cell(h, w) for w in columns] for h in rows],
        title="the patch of a 4 × 8 tile",
        caption=["for a 3 × 3 window"],
        row_labels=rows,
        column_labels=columns,
        merge=True,
    )
    layout = capture(lambda: {"windows": windows_layout(window)})["windows"]
    return draw.beside(patch, draw.layout_grid(layout, title="(PIXEL, S)", colour=lambda i: i))


def gathered(case: Conv, step: int) -> list[list[int]]:
    """Channel 0 of the matrix that a step multiplies, when the pixels are numbered from 1.

    Filter k is 1 at tap k and 0 elsewhere, so the kernel's output is that matrix.
    """
    spec, taps = NOTE.spec(case, {"step": step}), math.prod(case.window)
    x = spec.case.operands("cpu")
    x.x.view(-1, case.c)[:, 0] = torch.arange(1, case.n * case.h * case.w + 1)
    x.weight.zero_().view(case.k, taps, case.c)[:taps, :, 0] = torch.eye(taps)
    emulate(KERNEL.emulator(spec), x)
    return x.out.view(-1, case.k)[:, :taps].int().tolist()


def im2col() -> draw.Panel:
    case = Conv(1, 3, 4, TILE_K, 16)

    def cells(rows: list[list[int]]) -> list[list[draw.Cell]]:
        return [[draw.Cell(str(v), (v - 1) // 4 if v else None, v == 6) for v in r] for r in rows]

    taps = [f"{r},{s}" for r, s in itertools.product(*map(range, case.window))]
    image = draw.grid(cells(torch.arange(1, 13).view(3, 4).tolist()), title="the image")
    matrix = draw.grid(
        cells(gathered(case, 3)),
        title="its im2col matrix",
        caption=["down: the output pixel; across: the tap (r, s)"],
        column_labels=taps,
        cell_size=(26, 16),
    )
    return draw.beside(image, matrix)


def walk() -> draw.Panel:
    """The pixels that TMA reads for rows 4 to 11, at the first tap and at the middle one."""
    case = Conv(2, 5, 5, TILE_K, 16, stride=2)
    matrix, rows = gathered(case, 4), range(4, 12)

    def panel(tap: int) -> draw.Panel:
        read = {matrix[row][tap]: row for row in rows}
        pixels = torch.arange(1, 51).view(2, 5, 5).tolist()
        images = [
            draw.grid(
                [
                    [draw.Cell(str(read[v]), n) if v in read else draw.Cell() for v in line]
                    for line in image
                ],
                caption=[f"image {n}"],
            )
            for n, image in enumerate(pixels)
        ]
        zeros = ", ".join(str(row) for row in rows if not matrix[row][tap]) or "none"
        title = "offset ({}, {})".format(*divmod(tap, 3))
        return draw.captioned(draw.beside(*images, gap=12), title, f"rows of zeros: {zeros}")

    return draw.beside(panel(0), panel(4))


def figures() -> dict[str, draw.Panel]:
    return {"halo": halo(), "im2col": im2col(), "walk": walk()}
