"""Importing this module makes "cutegemm" an `attn_implementation` and an `experts_implementation`.

It also has `quantized_config`, for loading quantised checkpoints.

It is apart from the package's own import, because importing transformers takes seconds.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations import moe

from cutegemm.generation import compile_generate as compile_generate
from cutegemm.ops.attention import attention
from cutegemm.ops.experts import experts
from cutegemm.ops.product import INPUT_DTYPES
from cutegemm.quantized.pretrained import quantized_config

__all__ = ["attention_forward", "experts_forward", "quantized_config"]

NAME = "cutegemm"
# What some models pass for an implementation to apply, and attention has no argument for.
REFUSED = ("indices", "block_indices", "head_mask")
ACTIVATIONS = {  # by the names of their modules' classes
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    **dict.fromkeys(("GELU", "GELUActivation"), "gelu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation"), "gelu_tanh"),
    "ReLU": "relu",
}


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attend as transformers' "sdpa" does. Padding and any sliding window are in the mask."""
    for name in REFUSED:
        if options.get(name) is not None:
            raise ValueError(f'the model passes {name}: use attn_implementation="eager"')
    bias, sinks = options.get("position_bias"), options.get("s_aux", options.get("sinks"))
    addends = (x for x in (bias, attention_mask) if x is not None)
    if dropout or (torch.is_grad_enabled() and any(x.requires_grad for x in addends)):
        if sinks is not None or options.get("softcap") is not None:
            raise ValueError(
                "the model has dropout or a learned bias, together with sinks or a soft cap: "
                'use attn_implementation="eager"'
            )
        settings = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal} | options
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **settings)

    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask is left out when causality says all. A lone query then stands after every key.
    is_causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)
    out, lse = attention(
        query,
        key,
        value,
        _with_bias(attention_mask, bias),
        is_causal=is_causal,
        scale=scaling,
        softcap=options.get("softcap"),
        return_lse=True,
    )
    if sinks is not None:  # one more logit for each head, whose value is zero
        out = (out * torch.sigmoid(lse - sinks.view(-1, 1))[..., None]).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return bias.where(mask, -math.inf) if mask.dtype == torch.bool else bias + mask


def experts_forward(module: Any, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Run a layer of experts. One with biases or a gate of its own goes to "grouped_mm"."""
    activation = ACTIVATIONS.get(type(getattr(module, "act_fn", None)).__name__)
    is_usual = (
        activation is not None
        and getattr(module.act_fn, "approximate", "none") == "none"
        and type(module)._apply_gate is moe._default_apply_gate
        and getattr(module, "has_gate", True)
        and not (module.has_bias or getattr(module, "has_post_expert_norm", False))
        and (module.down_proj.dtype in INPUT_DTYPES or torch.is_autocast_enabled(x.device.type))
    )
    if not is_usual or activation is None:
        return moe.grouped_mm_experts_forward(module, x, indices, weights)
    gate_up, down = module.gate_up_proj, module.down_proj
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    result = experts(x.to(down.dtype), gate_up, down, indices, weights, activation=activation)
    return result.to(x.dtype)


moe.ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
