"""A cache of keys and values at fixed addresses, and the attention that fills and reads it.

The model is run as if it had no cache, and its attention function keeps one, as under vLLM's
backend for transformers. A sequence's keys start at row 0 whatever its padding, so that lengths say
all that a mask would.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from cutegemm import torch_private
from cutegemm.ops.attention import attention

NAME = "cutegemm_cached"  # with no mask function of this name, transformers makes no mask
# What some models pass for an implementation to apply, and a length cannot stand for.
REFUSED = ("position_bias", "indices", "block_indices", "head_mask")


class Places:
    """Where the tokens of a forward pass go. All layers share one."""

    capacity: int  # rows for a sequence, of which the last takes the padding
    sequences: Tensor  # (batch, 1): 0, 1, 2, ...
    rows: Tensor  # (batch, tokens)
    lengths: Tensor  # (batch,), with these tokens


class LayerCache:
    """It is an attribute of its module, so that one graph serves every layer."""

    def __init__(self, places: Places) -> None:
        self.places = places
        self.tensors: list[Tensor] = []  # keys and values: (batch, heads, capacity, width)
        self._last_pass: Tensor | None = None

    def append(self, key: Tensor, value: Tensor) -> list[Tensor]:
        places = self.places
        if not torch.compiler.is_compiling():
            if self._last_pass is places.lengths:
                _refuse("a layer attends twice")
            self._last_pass = places.lengths
        if not self.tensors:
            for x in (key, value):
                self.tensors.append(x.new_zeros(*x.shape[:2], places.capacity, x.shape[3]))
                torch_private.maybe_mark_dynamic(self.tensors[-1], 2)
        for kept, new in zip(self.tensors, (key, value), strict=True):
            kept[places.sequences, :, places.rows] = new.transpose(1, 2)
        return self.tensors


def attend_from_cache(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or any(options.get(name) is not None for name in REFUSED):
        _refuse("its attention has a mask or a bias of its own")
    if not getattr(module, "is_causal", True) or options.get("is_causal") is False:
        _refuse("its attention is not causal")
    cache: Any = module.cutegemm_cache
    key, value = cache.append(key, value)
    if (tokens := query.shape[2]) > 1:  # a prompt, which the planner should see as no longer
        key, value = key[:, :, :tokens], value[:, :, :tokens]
    window, sinks = options.get("sliding_window"), options.get("s_aux", options.get("sinks"))
    out, lse = attention(
        query,
        key,
        value,
        is_causal=True,
        scale=scaling,
        bottom_right=True,
        window=(window - 1, 0) if window else None,
        softcap=options.get("softcap"),
        kv_lengths=cache.places.lengths,
        return_lse=True,
    )
    if sinks is not None:  # one more logit for each head, whose value is zero
        out = (out * torch.sigmoid(lse - sinks.view(-1, 1))[..., None]).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"compile_generate cannot take this model, as {reason}: `del model.generate`")


AttentionInterface.register(NAME, attend_from_cache)
