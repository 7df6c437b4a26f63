"""Note 14 in C++: build four_bit_weights.cu, check it and time it beside cuBLAS in bf16."""

from collections.abc import Mapping
from dataclasses import replace

from four_bit_case import GROUP, ROWS, SLAB_WORDS, Layer

from cutegemm import lab
from cutegemm.lab.case import Setting

ORDER_OF_STEP = {1: None, 2: "rows", 3: "rows", 4: "threads", 5: "pairs"}
MOST_SHARED_BYTES = 227 * 1024


class FourBitNote(lab.Note[Layer]):
    """A note in which the step decides how the weights are stored."""

    def spec(self, case: Layer, chosen: Mapping[str, Setting] | None = None) -> lab.Spec[Layer]:
        step = {**case.settings, **(chosen or {})}.get("step", self.flags["step"].default)
        assert isinstance(step, int)
        return super().spec(replace(case, order=ORDER_OF_STEP[step]), chosen)


def stage_bytes(spec: lab.Spec[Layer]) -> int:
    """A tile of X, and a slab for each consumer."""
    slab = 4 * SLAB_WORDS if spec.case.order else 2 * ROWS * GROUP
    return 2 * spec["tokens"] * GROUP + spec["consumers"] * slab


def validate(spec: lab.Spec[Layer]) -> None:
    unpacked = spec["consumers"] * 2 * ROWS * GROUP if spec["step"] == 2 else 0
    if spec["stages"] * (stage_bytes(spec) + 16) + unpacked > MOST_SHARED_BYTES:
        raise ValueError("the stages need more than 227 KiB: give fewer --stages or --tokens")
    if spec.case.m > 65535 * spec["tokens"]:
        raise ValueError("a grid has at most 65,535 tiles of X: give a smaller M")


NOTE = FourBitNote(
    cases=[
        Layer(16, 28672, 4096),
        Layer(1, 28672, 4096, settings={"step": 5, "tokens": 8}),
        Layer(16, 4096, 14336, settings={"step": 5}),
        Layer(21, 5001, 1152, settings={"step": 5}),
    ],
    flags={
        "step": lab.Flag(
            5,
            "1: bf16; 2: int4; 3: from registers; 4: in the threads' order; 5: with bit tricks",
            (1, 2, 3, 4, 5),
            each=True,
        ),
        "tokens": lab.Flag(16, "rows in a tile of X: wgmma's N", (8, 16, 32, 64, 128)),
        "stages": lab.Flag(4, "stages in the pipeline", (2, 3, 4, 6, 8)),
        "consumers": lab.Flag(2, "warpgroups that share a tile of X", (1, 2)),
    },
    hopper=True,
    validate=validate,
    small=(21, 100, 640),
)
KERNEL = lab.Cuda(NOTE, __file__)

if __name__ == "__main__":
    lab.main(KERNEL)
