"""The main loop for float32 at full accuracy, on tensor cores that multiply only 11 bits.

Each operand comes as a high part and a low one, both in TF32: see `copies`. Of their four products,
low × low is too small to matter. The tensor cores round their sums towards zero, which over a long
K would add up. So those of high × high start afresh in every step, and ordinary float32 additions
promote them, while the tensor cores are busy with the two small products. The scheme is that of
Ootomo and Yokota, "Recovering single precision accuracy from Tensor Cores" (2022).
"""

import math
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32, Uint32
from cutlass.cute.nvgpu import warpgroup

from cutegemm.kernels.gemm.copies import LOW_SCALE
from cutegemm.kernels.gemm.device.mainloop import FixedMainLoop, make_accumulators, wgmma


@dataclass(frozen=True)
class SplitMainLoop(FixedMainLoop):
    large: cute.Tensor  # one step's sums of high × high
    small: cute.Tensor  # the whole tile's sums of high × low and low × high

    @staticmethod
    def around(plain: FixedMainLoop) -> "SplitMainLoop":
        large, small = (make_accumulators(plain.spec) for _ in range(2))
        return SplitMainLoop(**vars(plain), large=large, small=small)

    def begin(self, position: Uint32) -> None:
        self.acc.fill(0.0)
        super().begin(position)

    def end(self, position: Uint32, steps: Int32) -> None:
        """An infinite operand makes the small sums NaN. The large ones then say what is right."""
        super().end(position, steps)
        acc, small = self.acc.load(), self.small.load()
        is_finite = cute.math.absf(small) < math.inf
        self.acc.store(cute.where(is_finite, acc + small * (1 / LOW_SCALE), acc))

    def _issue(self, position: Uint32, overwrite: bool) -> None:
        mma, stage = wgmma(self.spec), self.pipeline.stage(position)
        low = cute.size(self.tCrA, mode=[2]) // 2  # a stage has the high parts, then the low ones

        def multiply(sums: cute.Tensor, of_a: int, of_b: int, adds: bool) -> None:
            mma.set(warpgroup.Field.ACCUMULATE, adds)
            a, b = self.tCrA[None, None, of_a, stage], self.tCrB[None, None, of_b, stage]
            cute.gemm(mma, sums, a, b, sums)

        self.pipeline.wait_full(position)
        warpgroup.fence()  # orders the last promotion's reads of `large` before these writes
        for k in range(low):
            multiply(self.large, k, k, k > 0)
        warpgroup.commit_group()
        for k in range(low):
            multiply(self.small, k, low + k, k > 0 or not overwrite)
            multiply(self.small, low + k, k, True)
        warpgroup.commit_group()
        warpgroup.wait_group(1)  # keeps `large` from being read while it is written
        self.acc.store(self.acc.load() + self.large.load())
