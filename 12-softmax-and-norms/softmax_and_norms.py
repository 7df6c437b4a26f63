"""Note 12 in C++: build softmax_and_norms.cu, check it, and time it beside torch and a copy."""

from collections.abc import Mapping
from dataclasses import replace

from row_cases import VECTOR, Chain, Rows

from cutegemm import lab
from cutegemm.lab.case import Setting

CLUSTER = 8  # blocks that share a row in step 5: the most that every Hopper GPU allows
MOST_THREADS = 1024  # in a block
SMALL_CHAIN = (137, 520)  # ragged, and with more tiles along a row than lanes that share it


def team(n: int, step: int, vectors: int) -> dict[str, int]:
    """Who shares a row: the fewest threads, a power of two, that hold it in `vectors` each."""
    blocks, threads = CLUSTER if step == 5 else 1, 32
    while 3 <= step <= 6 and threads < MOST_THREADS and threads * blocks * vectors * VECTOR < n:
        threads *= 2
    return {"threads": threads, "blocks": blocks}


def objection(spec: lab.Spec[Rows]) -> str | None:
    """Why a step cannot run a case, if it cannot."""
    case, step = spec.case, spec["step"]
    if step not in case.steps:
        return f"{case.traits[0]} has steps {case.steps[0]} to {case.steps[-1]}, not step {step}"
    room = spec["threads"] * spec["blocks"] * spec["vectors"] * VECTOR
    if step in (4, 5, 6) and case.n > room:
        way_out = 7 if step == 6 else 3
        return f"step {step} has registers for {room:,} elements of a row: give --step {way_out}"
    return None


class RowsNote(lab.Note[Rows]):
    """A note whose cases run only the steps that suit them, with threads to suit their rows."""

    def _settle(self, case: Rows, chosen: Mapping[str, Setting]) -> lab.Spec[Rows]:
        given = super().spec(case, chosen)
        if isinstance(case, Chain):
            case = replace(case, fused=given["step"] == 7)
        threads = team(case.n, given["step"], given["vectors"])
        return lab.Spec(case, {**given.settings, **threads, **given.settings})

    def spec(self, case: Rows, chosen: Mapping[str, Setting] | None = None) -> lab.Spec[Rows]:
        spec = self._settle(case, {"step": case.steps[-1], **case.settings, **(chosen or {})})
        if why := objection(spec):
            raise ValueError(why)
        return spec

    def specs(
        self, case: Rows, chosen: Mapping[str, Setting] | None = None
    ) -> list[lab.Spec[Rows]]:
        settled = {**case.settings, **(chosen or {})}
        choices = [settled] if "step" in settled else [{**settled, "step": s} for s in case.steps]
        specs = (self._settle(case, choice) for choice in choices)
        return [spec for spec in specs if not objection(spec)]

    def shrunk(self, spec: lab.Spec[Rows]) -> lab.Spec[Rows]:
        if not isinstance(spec.case, Chain):
            return super().shrunk(spec)
        return self.spec(spec.case.resized(*map(min, spec.case.shape, SMALL_CHAIN)), spec.settings)


NOTE = RowsNote(
    cases=[
        Rows("Softmax", 16384, 4096),
        Rows("Softmax", 512, 131072),
        Rows("RmsNorm", 16384, 4096, {"step": 4}),
        Rows("LayerNorm", 16384, 4096, {"step": 4}),
        Chain("RmsNorm", 65536, 1024),
    ],
    flags={
        "step": lab.Flag(
            5,
            "1: a warp, three passes; 2: two passes; 3: a block; 4: one pass; 5: a cluster; "
            "6: a norm between two GEMMs; 7: inside them",
            choices=range(1, 8),
            each=True,
        ),
        "vectors": lab.Flag(4, "16-byte vectors that a thread keeps of its row", (1, 2, 4, 8)),
        "mbarrier": lab.Flag(True, "step 5 waits on an mbarrier, or on the cluster's barrier"),
    },
    hopper=True,
    small=(2, 33000),
)
KERNEL = lab.Cuda(NOTE, __file__)

if __name__ == "__main__":
    lab.main(KERNEL)
