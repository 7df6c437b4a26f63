"""The model, the calls and the contenders. This imports no transformers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cutegemm.bench.models.workloads import WORKLOADS

INDUCTOR = "inductor"
# Each of ours, with its weights' format. Inductor's are bfloat16.
OURS = {"cutegemm": None, "cutegemm-fp8": "fp8", "cutegemm-int4": "int4"}


@dataclass(frozen=True)
class Workload:
    config: Mapping[str, Any]  # of a Llama
    prompt: int = 128  # tokens, in the first call and the timed ones
    new: int = 256
    calls: int = 200  # with prompts of random lengths
    longest: int = 2000
    few: int = 3  # new tokens in each of those
    device: str = "cuda"

    def __str__(self) -> str:
        layers, width = self.config["num_hidden_layers"], self.config["hidden_size"]
        return (
            f"Llama with {layers} layers of {width}, "
            f"batch 1, {self.new} tokens after a prompt of {self.prompt}; then {self.calls} "
            f"prompts of 1 to {self.longest}"
        )


LLAMA_3_8B = Workload({**WORKLOADS["llama-train"].config, "num_hidden_layers": 32})
