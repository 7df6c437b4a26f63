"""PTX's types as numpy's, and conversions for the floating-point formats that numpy lacks."""

import numpy as np

from cutegemm.emulator.lanes import Array

FLOATS = ("f16", "bf16", "tf32", "f32", "f64", "e4m3", "e5m2")

# What holds a value of each type. Narrow floats and pairs are held as their bits.
STORAGE: dict[str, np.dtype] = {
    "pred": np.dtype(bool),
    **{
        f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
        for letter, kind in ("bu", "uu", "si")
        for size in (1, 2, 4, 8)
    },
    "f32": np.dtype("f4"),
    "f64": np.dtype("f8"),
    **dict.fromkeys(("e4m3", "e5m2"), np.dtype("u1")),
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), np.dtype("u2")),
    **dict.fromkeys(("tf32", "f16x2", "bf16x2", "u16x2", "s16x2"), np.dtype("u4")),
}


def _fp8_values(mantissa_bits: int) -> Array:
    codes = np.arange(128)
    exponent, mantissa = codes >> mantissa_bits, codes % (1 << mantissa_bits)
    bias = (1 << (6 - mantissa_bits)) - 1
    values = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (exponent.clip(1) - bias)
    if mantissa_bits == 3:
        values[127] = np.nan
    else:
        values[124:] = np.inf, np.nan, np.nan, np.nan
    return np.concatenate([values, -values]).astype(np.float32)


_FP8 = {"e4m3": _fp8_values(3), "e5m2": _fp8_values(2)}
LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "f16": 65504.0, "bf16": 255 * 2.0**120}
SMALLEST_NORMAL = {"e4m3": 2.0**-6, "e5m2": 2.0**-14, "f16": 2.0**-14}


def is_float(name: str) -> bool:
    return name.removesuffix("x2") in FLOATS


def decode(name: str, stored: Array) -> Array:
    """The numbers in contiguous data of any width. A pair's two halves end up side by side."""
    name = name.removesuffix("x2")
    bits = stored.view(STORAGE[name])
    if name == "f16":
        return bits.view(np.float16).astype(np.float32)
    if name == "bf16":
        return (bits.astype(np.uint32) << np.uint32(16)).view(np.float32)
    if name == "tf32":
        return (bits & np.uint32(0xFFFFE000)).view(np.float32)
    return _FP8[name][bits] if name in _FP8 else bits


def encode(name: str, values: Array) -> Array:
    """The inverse of `decode`. Floats round to nearest, ties to even, and FP8 saturates."""
    single = name.removesuffix("x2")
    if single == "f16":
        bits = values.astype(np.float16)
    elif single == "bf16":
        wide = values.astype(np.float32).view(np.uint32)
        rounded = (wide + np.uint32(0x7FFF) + (wide >> np.uint32(16) & np.uint32(1))) >> 16
        bits = np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)
    elif single in _FP8:
        finite = _FP8[single][:128][np.isfinite(_FP8[single][:128])]
        midpoints = (finite[:-1] + finite[1:]) / 2
        down, up = (np.searchsorted(midpoints, abs(values), side) for side in ("left", "right"))
        codes = np.where(down % 2, up, down) + 128 * np.signbit(values)
        bits = np.where(np.isnan(values), 0x7F, codes).astype(np.uint8)
    else:
        bits = values.astype(STORAGE[single], copy=False)
    return bits.view(STORAGE[name])


def round_to_tf32(values: Array) -> Array:
    """Round float32 to nearest, ties to even, with ten bits after the point."""
    bits = values.view(np.uint32)
    rounded = (bits + np.uint32(0xFFF) + (bits >> np.uint32(13) & np.uint32(1))) >> 13 << 13
    return np.where(np.isnan(values), np.float32("nan"), rounded.view(np.float32))


def flush(name: str, values: Array) -> Array:
    """What `.ftz` does: numbers below the type's normal range become zeros."""
    smallest = SMALLEST_NORMAL.get(name.removesuffix("x2"), 2.0**-126)
    return np.where(abs(values) < smallest, values * 0, values)


def round_towards(mode: str, values: Array) -> Array:
    """A wider float to float32 in one of PTX's directed modes: rz, rm or rp."""
    nearest = values.astype(np.float32)
    overshot = {"rz": abs(nearest) > abs(values), "rm": nearest > values, "rp": nearest < values}
    goal = np.float32({"rz": 0, "rm": -np.inf, "rp": np.inf}[mode])
    return np.where(overshot[mode], np.nextafter(nearest, goal), nearest)
