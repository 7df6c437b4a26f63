"""The models, the shapes that each runs on, and who competes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

EAGER = "eager"
INDUCTOR = "inductor"
AUTOTUNED = "max-autotune"
OURS = "cutegemm"
OURS_FP8 = "cutegemm-fp8"
FP8_ROWS, FP8_BLOCKS = "cutegemm-fp8-row", "cutegemm-fp8-block"
FP8_TRAINING = {FP8_ROWS: "row", FP8_BLOCKS: "block"}  # the backend's option for each
IN_FP8 = (OURS_FP8, *FP8_TRAINING)
FLOAT32 = "float32"  # the reference, which is never timed


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    tokens: int  # of each sequence, in one call
    cached: int = 0  # earlier tokens, whose keys and values are in the cache


@dataclass(frozen=True)
class Workload:
    family: str  # a key of `NETWORKS`
    config: Mapping[str, Any]  # what differs from the family's default configuration
    cases: tuple[Case, ...]
    contenders: tuple[str, ...] = (EAGER, INDUCTOR, OURS)


@dataclass(frozen=True)
class Course:
    """A training run of a GPT-2 that reads bytes."""

    config: Mapping[str, Any]
    steps: int
    batch: int
    tokens: int


_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
_LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "vocab_size": 128256,
}

WORKLOADS = {
    "gpt2": Workload("gpt2", _NO_DROPOUT, (Case("training step, 8 × 1024", 8, 1024),)),
    "llama": Workload(
        "llama",
        # The layers are given embeddings, so the table is never read.
        {**_LLAMA_3_8B, "num_hidden_layers": 8, "vocab_size": 8},
        (
            Case("prefill, 4096 tokens", 1, 4096),
            Case("decode, batch 1", 1, 1, cached=1023),
            Case("decode, batch 16", 16, 1, cached=1023),
        ),
        (EAGER, INDUCTOR, OURS, OURS_FP8),
    ),
    "llama-train": Workload(
        "trained llama",
        {**_LLAMA_3_8B, "num_hidden_layers": 4},
        (Case("training step, 2 × 4096", 2, 4096),),
    ),
    # Longest first: Inductor tunes its kernels for the first length that it sees.
    "bert": Workload(
        "bert", {}, tuple(Case(f"16 × {n}", 16, n) for n in (128, 119, 100, 81, 62, 43, 24, 5))
    ),
}

# A workload for each recipe, since an H100 has no room for a fourth copy of the model.
WORKLOADS |= {
    f"llama-fp8-{scaling}": replace(WORKLOADS["llama-train"], contenders=(EAGER, INDUCTOR, name))
    for name, scaling in FP8_TRAINING.items()
}

CURVE = "curve"
COURSE = Course(
    {
        **_NO_DROPOUT,
        "n_layer": 4,
        "n_embd": 256,
        "n_head": 4,
        "vocab_size": 257,  # the bytes and an end-of-text token: odd, as GPT-2's own is
        "bos_token_id": 256,
        "eos_token_id": 256,
    },
    steps=200,
    batch=16,
    tokens=256,
)
