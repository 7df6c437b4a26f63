"""Note 01's figure, drawn from the kernel's own MMA object by `make figures`."""

from cutedsl_minimal_gemm import make_mma

from cutegemm.lab import draw
from cutegemm.lab.capture import capture


def figures() -> dict[str, draw.Panel]:
    mma = capture(lambda: {"mma": make_mma()})["mma"]
    return {"fragments": draw.mma_map(mma, mark=5)}
