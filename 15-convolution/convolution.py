"""Note 15 in C++: build convolution.cu, check it and time it beside cuDNN."""

import math
from collections.abc import Mapping
from dataclasses import replace

from conv_case import TILE_K, TILE_M, VECTOR, Conv

from cutegemm import lab
from cutegemm.lab.case import Setting

THREADS, PIXELS = 256, 4  # of a block in steps 1 and 2, and of a thread in step 2
MOST_SHARED_BYTES = 227 * 1024


def patch_shape(tile: tuple[int, int], window: tuple[int, int], stride: int) -> tuple[int, int]:
    """The input pixels that a tile of outputs needs, with rows of whole vectors of four floats."""
    height, width = ((size - 1) * stride + taps for size, taps in zip(tile, window, strict=True))
    return height, -(-width // 4) * 4


def tile_shape(tile_h: int) -> tuple[int, int]:
    return tile_h, THREADS * PIXELS // tile_h


def validate(spec: lab.Spec[Conv]) -> None:
    case = spec.case
    tile_h, depth, filters = case.blocking
    patch = math.prod(patch_shape(tile_shape(tile_h), case.window, case.stride))
    if case.step not in case.steps:
        raise ValueError(
            f"steps 3 and 4 need C to be a multiple of {TILE_K}, and K of {VECTOR}: give --step 2"
        )
    if case.k > 65535:
        raise ValueError("a grid has at most 65,535 tiles of filters: give a smaller K")
    staged = 4 * depth * (patch + filters * math.prod(case.window))
    if case.step == 2 and staged > MOST_SHARED_BYTES:
        raise ValueError("the patch and the weights need more than 227 KiB: give another --step")
    stage = 2 * (TILE_M + spec["tile_n"]) * TILE_K + 16
    if case.step >= 3 and spec["stages"] * stage > MOST_SHARED_BYTES:
        raise ValueError("the stages need more than 227 KiB: give fewer --stages")


class ConvNote(lab.Note[Conv]):
    """A note whose cases run only the steps that suit them."""

    def spec(self, case: Conv, chosen: Mapping[str, Setting] | None = None) -> lab.Spec[Conv]:
        settled = {"step": case.steps[-1], **case.settings, **(chosen or {})}
        assert isinstance(settled["step"], int)
        return super().spec(replace(case, step=settled["step"]), settled)

    def specs(
        self, case: Conv, chosen: Mapping[str, Setting] | None = None
    ) -> list[lab.Spec[Conv]]:
        settled = {**case.settings, **(chosen or {})}
        steps = [step for step in case.steps if settled.get("step", step) == step]
        return [self.spec(case, {**settled, "step": step}) for step in steps]

    def shrunk(self, spec: lab.Spec[Conv]) -> lab.Spec[Conv]:
        case = spec.case
        if case.uses_tensor_cores:
            return super().shrunk(spec)
        # The direct kernels have many more instructions to emulate, so they get less to do.
        _, depth, filters = case.blocking
        small = (2, 1, 1100) if case.h == 1 else (1, 34, 37)
        if case.c * case.k > 1:
            small = (1, max(4, case.window[0]), max(7, case.window[1]))
        shape = map(min, case.shape, (*small, 3 * depth, 3 * filters))  # the same blocking
        return self.spec(case.resized(*shape), spec.settings)


NOTE = ConvNote(
    cases=[
        Conv(256, 1, 65536, 1, 1, window=(1, 15), padding=(0, 7)),
        Conv(16, 1024, 1024, 1, 1, window=(7, 7), padding=(3, 3)),
        Conv(128, 28, 28, 128, 128),
        Conv(128, 28, 28, 256, 256, stride=2, settings={"step": 4}),
        Conv(128, 56, 56, 64, 64, settings={"step": 4, "tile_n": 64}),
        Conv(9, 37, 41, 192, 72, window=(2, 5), padding=(0, 1), settings={"step": 4}),
    ],
    flags={
        "step": lab.Flag(
            4,
            "1: direct; 2: with a halo; 3: im2col and a GEMM; 4: the implicit GEMM",
            (1, 2, 3, 4),
            each=True,
        ),
        "tile_n": lab.Flag(128, "filters in a tile of the GEMM", (64, 128, 256)),
        "stages": lab.Flag(3, "stages in the GEMM's pipeline", (2, 3, 4, 6)),
    },
    hopper=True,
    validate=validate,
    small=(3, 7, 9, 128, 72),
)
KERNEL = lab.Cuda(NOTE, __file__)

if __name__ == "__main__":
    lab.main(KERNEL)
