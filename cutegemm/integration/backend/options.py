"""The `mode` and `options` of `torch.compile`: ours, and the rest for Inductor."""

import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch._inductor import config

QUANTIZED_TYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
OWN = ("quantize", "dry_run")


class Options(NamedTuple):
    quantize: torch.dtype | None
    dry_run: bool
    inductor: dict[str, Any]


def parse_options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    rest = dict(options or {})
    quantize, dry_run = rest.pop("quantize", None), rest.pop("dry_run", False)
    if quantize not in (None, *QUANTIZED_TYPES):
        raise ValueError(f'The option "quantize" is {quantize!r}: pass "fp8", "int8" or None')
    if not isinstance(dry_run, bool):
        raise TypeError(f'The option "dry_run" is {dry_run!r}: pass True or False')
    known = [*OWN, *torch._inductor.list_options()] if rest else []
    for name in rest:
        if str(name).replace("-", "_") not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            raise ValueError(
                f"The option {name!r} is unknown{f' (is it {close[0]!r}?)' if close else ''}: "
                'cutegemm takes "quantize", "dry_run" and those of torch._inductor.list_options()'
            )
    # torch's own wrapper checks the types, expands the mode and prepares the profiler for graphs.
    inductor = torch._TorchCompileInductorWrapper(mode, rest, None).config
    inductor.setdefault("joint_custom_pre_pass", config.joint_custom_pre_pass)
    return Options(QUANTIZED_TYPES.get(quantize), dry_run, inductor)
