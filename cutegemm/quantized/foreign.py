"""Reads one layer of a GPTQ, AWQ, compressed-tensors or FP8 checkpoint, without their libraries."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegemm.kernels.parts.hardware import ceil_div
from cutegemm.quantized.formats import E4M3
from cutegemm.quantized.stored import fields
from cutegemm.quantized.weight import QuantizedWeight

Config = dict[str, Any]  # a checkpoint's `quantization_config`
Parts = dict[str, Tensor]  # a layer's tensors, by the last word of their names
Shape = tuple[int, int]  # (N, K)

AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble in which each of eight columns lies
FOR_ACTIVATIONS = ("input_scale", "input_zero_point", "input_global_scale", "activation_scale")


def _gptq(parts: Parts, config: Config, shape: Shape) -> dict[str, Any]:
    bits, words = config["bits"], parts["qzeros"]
    if config.get("checkpoint_format", config.get("format", "gptq")) == "gptq_v2":
        zeros = fields(words, bits)
    # The first convention stores each zero point less one. GPTQModel subtracts from whole words,
    # so a zero point of 0 borrows from its neighbour, whereas AutoGPTQ's wraps around.
    elif "gptqmodel" in str((config.get("meta") or {}).get("quantizer")):
        zeros = fields(words + (0x11111111 if bits == 4 else 0x01010101), bits)
    else:
        zeros = (fields(words, bits) + 1) & (2**bits - 1)
    return {
        "codes": fields(parts["qweight"].T, bits)[:, : shape[1]],
        "scales": parts["scales"].T,
        "zeros": zeros[:, : shape[0]].T,
        "format": f"int{bits}",
        "group": _group(config.get("group_size"), shape),
        "column_groups": parts.get("g_idx"),
    }


def _awq(parts: Parts, config: Config, shape: Shape) -> dict[str, Any]:
    def columns(words: Tensor) -> Tensor:
        return fields(words, 4).unflatten(1, (-1, 8))[..., AWQ_PLACES].flatten(1).T

    codes, zeros = columns(parts["qweight"]), columns(parts["qzeros"])
    group = _group(config.get("group_size"), shape)
    return {"codes": codes, "scales": parts["scales"].T, "zeros": zeros, "group": group}


def _compressed(parts: Parts, config: Config, shape: Shape) -> dict[str, Any]:
    """One checkpoint may mix formats, which the types of a layer's tensors tell apart."""
    (rows, depth), zeros = shape, parts.get("weight_zero_point")
    codes = parts["weight_packed" if "weight_packed" in parts else "weight"]
    scales = parts["weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"]
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    scales = scales.float().reshape(*scales.shape, 1, 1).flatten(1)
    if codes.dtype == torch.int32:
        bits = 4 if codes.shape[1] == ceil_div(depth, 8) else 8
        format, codes = f"int{bits}", fields(codes, bits)[:, :depth]
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = fields(zeros.T, bits)[:, :rows].T
        elif zeros is not None:
            zeros = zeros.int() + 2 ** (bits - 1)
    elif codes.dtype == torch.int8:
        format, codes = "int8", codes.view(torch.uint8) ^ 128
        zeros = None if zeros is None else zeros.int() + 128
    elif zeros is not None and zeros.float().any():
        raise ValueError("its floating-point codes have zero points")
    elif codes.dtype == torch.uint8:
        format = "nvfp4" if "weight_global_scale" in parts else "mxfp4"
        codes, scales, zeros = fields(codes, 4), scales / parts.get("weight_global_scale", 1), None
    elif codes.dtype == E4M3:
        format, zeros = "fp8", None
    else:
        raise ValueError(f"its codes are {codes.dtype}")

    height, group = _block(config, shape, scales.shape)
    zeros = None if zeros is None else zeros.reshape(scales.shape)
    places = torch.arange(rows, device=codes.device) // height
    order = parts.get("weight_g_idx")  # which is all -1 where it is unused
    return {
        "codes": codes,
        "scales": scales[places],
        "zeros": None if zeros is None else zeros[places],
        "format": format,
        "group": group,
        "column_groups": None if order is None or (order < 0).all() else order,
    }


def _group(size: int | None, shape: Shape) -> int:
    return shape[1] if size is None or size == -1 else size


def _schemes(config: Config) -> list[Config]:
    return [x["weights"] for x in config.get("config_groups", {}).values() if x.get("weights")]


def _block(config: Config, shape: Shape, counts: tuple[int, ...]) -> Shape:
    """Return how many rows and columns share a scale: of the config's sizes, the one that fits."""
    blocks = [config.get("weight_block_size")]
    blocks += [x.get("block_structure") or (1, x.get("group_size")) for x in _schemes(config)]
    sizes = [(x[0], _group(x[1], shape)) for x in blocks if x]
    cut = {tuple(map(min, x, shape)) for x in (*sizes, (1, shape[1]), shape)}
    fitting: list[Any] = [x for x in cut if tuple(map(ceil_div, shape, x)) == counts]
    if len(fitting) != 1:
        raise ValueError(f"the config does not say what shares each of its {tuple(counts)} scales")
    return fitting[0]


class Method(NamedTuple):
    read: Callable[[Parts, Config, Shape], dict[str, Any]]
    marks: tuple[str, ...]  # the tensors that only a quantised layer has
    others: tuple[str, ...]  # the rest of what such a layer may have, but for its bias


METHODS = {
    "gptq": Method(_gptq, ("qweight", "qzeros", "scales", "g_idx"), ()),
    "awq": Method(_awq, ("qweight", "qzeros", "scales"), ()),
    "compressed-tensors": Method(
        _compressed,
        ("weight_packed", "weight_scale", "weight_zero_point", "weight_global_scale"),
        ("weight", "weight_shape", "weight_g_idx", *FOR_ACTIVATIONS),
    ),
    "fp8": Method(_compressed, ("weight_scale_inv", "weight_scale"), ("weight", *FOR_ACTIVATIONS)),
}
COMPRESSED_FORMATS = (
    *(f"{x}-quantized" for x in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack")),
    "mixed-precision",
)


def _settings(config: Config) -> Iterator[tuple[str, Any, tuple]]:
    """Yield each setting that decides the layout, its value, and the values that can be read."""
    yield "quant_method", (method := config.get("quant_method")), tuple(METHODS)
    if method == "gptq":
        yield "bits", config.get("bits"), (4, 8)
        for name in ("checkpoint_format", "format"):
            yield name, config.get(name, "gptq"), ("gptq", "gptq_v2")
        yield "pack_dtype", config.get("pack_dtype", "int32"), ("int32",)
        for name in ("is_marlin_format", "rotation", "adapter"):
            yield name, config.get(name) or None, (None,)
        for pattern, changes in (config.get("dynamic") or {}).items():
            for name in {"bits", "group_size"} & {*(changes or ())}:
                yield f"{name} for {pattern}", changes[name], (config.get(name),)
    if method == "awq":
        yield "bits", config.get("bits", 4), (4,)
        yield "version", str(config.get("version", config.get("format", "gemm"))).lower(), ("gemm",)
        if config.get("backend") == "llm-awq":  # the others are kernels for one layout
            yield "backend", "llm-awq", ("autoawq",)
    if method == "compressed-tensors":
        for owner in (config, *config.get("config_groups", {}).values()):
            yield "format", owner.get("format") or config.get("format"), COMPRESSED_FORMATS
        for scheme in _schemes(config):
            yield "num_bits", scheme.get("num_bits"), (4, 8)
        yield "sparsity", (config.get("sparsity_config") or {}).get("format", "dense"), ("dense",)
        yield "transform_config", config.get("transform_config") or None, (None,)


def check_config(config: Config) -> None:
    for name, value, readable in _settings(config):
        if value not in readable:
            raise ValueError(
                f"the checkpoint's {name} is {value!r}, and cutegemm reads only "
                f"{', '.join(map(repr, readable))}: load it with its own library"
            )


def read_layer(parts: Parts, config: Config, shape: Shape, dtype: torch.dtype) -> QuantizedWeight:
    found = METHODS[config["quant_method"]].read(parts, config, shape)
    if found["codes"].shape != shape:
        raise ValueError(f"its codes are {tuple(found['codes'].shape)}, and the model's {shape}")
    middle = 128 if found.get("format") == "int8" else 8
    if found["zeros"] is not None and (found["zeros"] == middle).all():
        found["zeros"] = None  # which the kernel then need not read
    return QuantizedWeight.from_codes(**found, dtype=dtype)
