"""The `mode` and `options` of `torch.compile`: ours, and the rest for Inductor."""

import difflib
from collections.abc import Mapping
from typing import Any

import torch

from cutegemm.ops.fp8_linear import UNQUANTIZED, check_patterns, check_scaling
from cutegemm.torch_private import InductorWrapper, inductor_config, list_inductor_options

QUANTIZED_TYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
OWN = ("quantize", "fp8_training", "unquantized", "dry_run")


class Options:
    def __init__(self, mode: str | None, options: Mapping[str, Any] | None) -> None:
        rest = dict(options or {})
        quantize, self.dry_run = rest.pop("quantize", None), rest.pop("dry_run", False)
        if quantize not in (None, *QUANTIZED_TYPES):
            raise ValueError(f'The option "quantize" is {quantize!r}: pass "fp8", "int8" or None')
        self.quantize = QUANTIZED_TYPES.get(quantize)
        self.fp8_training = rest.pop("fp8_training", None)
        check_scaling('The option "fp8_training"', self.fp8_training)
        if self.quantize and self.fp8_training:
            raise ValueError(
                'The options "quantize" and "fp8_training" are both given: pass the first for '
                "inference, or the second to train"
            )
        self.unquantized = rest.pop("unquantized", UNQUANTIZED)  # patterns, for layers
        check_patterns('The option "unquantized"', self.unquantized)
        if not isinstance(self.dry_run, bool):
            raise TypeError(f'The option "dry_run" is {self.dry_run!r}: pass True or False')
        known = [*OWN, *list_inductor_options()] if rest else []
        for name in rest:
            if str(name).replace("-", "_") not in known:
                close = difflib.get_close_matches(str(name), known, n=1)
                raise ValueError(
                    f"The option {name!r} is unknown{f' (is it {close[0]!r}?)' if close else ''}: "
                    f"cutegemm takes {', '.join(OWN)} and those of torch._inductor.list_options()"
                )
        # torch's wrapper checks the types, expands the mode and prepares the profiler for graphs.
        self.inductor = InductorWrapper(mode, rest, None).config
        self.inductor.setdefault("joint_custom_pre_pass", inductor_config.joint_custom_pre_pass)
