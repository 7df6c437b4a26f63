"""Rounds float32 values to a narrower type, and finds the scale that fits them into 8 bits."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cutegemm.kernels.parts.hardware import LIMITS, SMALLEST_SCALE
from cutegemm.kernels.parts.memory import DTYPES


def scale_of(peak: Float32, dtype: str) -> Float32:
    """Return the scale of values whose largest magnitude is `peak`."""
    # Infinity times 0 is NaN, so both kinds of fault end as a NaN scale.
    return cute.arch.fmax(peak / LIMITS[dtype] + peak * 0.0, SMALLEST_SCALE, nan=True)


def round_to(values: cute.TensorSSA, dtype: str) -> cute.Tensor:
    """Round to nearest, ties to even, into registers. A NaN stays one in FP8, and is 0 in int8."""
    rounded = cute.make_rmem_tensor(values.shape, DTYPES[dtype])
    if dtype == "int8":
        for j in range(cute.size(rounded)):  # the DSL's own conversion to an integer truncates
            rounded[j] = cute.arch.inline_ptx(
                "cvt.rni.s32.f32 {$w0}, {$r0};",
                write_only_types=[Int32],
                read_only_args=[values[j]],
            ).to(cutlass.Int8)
    else:
        rounded.store(values.to(rounded.element_type))
    return rounded
