"""Each operator in torch operations that have standard ONNX nodes, or the reason why it has none.

An operator's reference will not do: it converts whole weights to float32, and loops over sizes.
A form multiplies in its operands' type, and never branches on a batch size or a length.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from cutegemm.kernels.attention.arguments import MAX_LENGTH
from cutegemm.ops.activations import ACTIVATIONS, is_traced
from cutegemm.ops.attention import Attention
from cutegemm.ops.cross_entropy import HeadLoss
from cutegemm.ops.gated_linear import GatedLinear
from cutegemm.ops.gemm import Gemm
from cutegemm.ops.norms import AddNorm, Norm
from cutegemm.ops.operator import Operator
from cutegemm.ops.rope import Rope
from cutegemm.ops.softmax import Softmax

# q is divided by this before its product. That is exact, and no default scale is smaller than its
# reciprocal, so the product overflows float16 only where the scaled scores would.
HEADROOM = 16


def standard_form(call: Operator) -> list[Tensor]:
    """Compute a call's outputs, in any type. Those that only some calls return come last."""
    if call.name in REFUSED:
        _refuse(*REFUSED[call.name])
    if type(call) not in FORMS:
        _refuse(call.name, "write that step with torch's operations")
    if call.saves and not isinstance(call, Gemm | GatedLinear):  # which `mlp` asks to save
        _refuse(f"{call.name} under torch.enable_grad()", "export the forward pass alone")
    return FORMS[type(call)](call)


def _refuse(what: str, way_out: str) -> NoReturn:
    raise NotImplementedError(f"cutegemm cannot export {what} to standard ONNX: {way_out}")


def _widest(*tensors: Tensor | None) -> torch.dtype:
    """Unlike torch's promotion, this counts a tensor that has no dimension."""
    return functools.reduce(torch.promote_types, (x.dtype for x in tensors if x is not None))


def _add(x: Tensor, addend: Tensor | None) -> Tensor:
    return x if addend is None else x.to(_widest(x, addend)) + addend


def _scale(x: Tensor, factor: float) -> Tensor:
    """ONNX would round the factor to x's type, so any but 1 is applied in float32."""
    return x if factor == 1 else x.float() * factor


def _soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def _activate(activation: str | None, x: Tensor) -> Tensor:
    if is_traced(activation):
        _refuse("a DSL activation", "leave it out, and apply it to the result in torch")
    return x if activation is None else ACTIVATIONS[activation].forward(x)


def _gemm(call: Gemm) -> list[Tensor]:
    if (dtype := call.outputs()[0].dtype) != call.a.dtype:
        _refuse(
            f"a gemm of {call.a.dtype} whose out_dtype or out is {dtype}",
            "a MatMul's result has its operands' type, so convert them and call torch.matmul",
        )
    total = _add(_scale(call.a @ call.b, call.alpha), call.bias)
    if call.c is not None and call.beta != 0:
        total = _add(total, _scale(call.c, call.beta))
    result = _activate(call.activation, total)
    if call.gamma is not None:
        result = result.to(_widest(result, call.gamma)) * call.gamma
    return [_add(result, call.post_residual), total]


def _gated_linear(call: GatedLinear) -> list[Tensor]:
    gate = _add(call.x @ call.w_gate.T, call.b_gate)
    up = _add(call.x @ call.w_up.T, call.b_up)
    return [_activate(call.activation, gate) * up, gate, up]


def _attention(call: Attention) -> list[Tensor]:
    for name in ("block_table", "kv_lengths", "cu_seq_q"):
        if getattr(call, name) is not None:
            _refuse(f"attention with {name}", "pad the sequences to a batch, and pass attn_mask")
    q, k, v, mask = call.q, call.k, call.v, call.attn_mask
    if k.shape[1] != q.shape[1]:
        group = q.shape[1] // k.shape[1]
        k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
    scale = call.scale or q.shape[3] ** -0.5
    scores = _soft_cap(((q / HEADROOM) @ k.mT).float() * (HEADROOM * scale), call.softcap)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if min(call.left, call.right) < MAX_LENGTH:
        places, columns = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        places = places + (k.shape[2] - q.shape[2]) if call.bottom_right else places
        distances = columns - places[:, None]
        scores = scores.where((distances >= -call.left) & (distances <= call.right), -math.inf)
    sees_none = (scores == -math.inf).all(-1)
    weights = scores.softmax(-1).masked_fill(sees_none[..., None], 0)
    return [weights.to(v.dtype) @ v, scores.logsumexp(-1).masked_fill(sees_none, -math.inf)]


def _norm(call: Norm) -> list[Tensor]:
    total = _add(call.x, call.residual)
    dtype = torch.promote_types(_widest(total, call.weight, call.bias), call.outputs()[0].dtype)
    weight, bias = (None if x is None else x.to(dtype) for x in (call.weight, call.bias))
    if call.centred:
        return [F.layer_norm(total.to(dtype), total.shape[-1:], weight, bias, call.eps), total]
    x = total.float()  # whose squares would overflow float16
    eps = x.new_full((1,), call.eps)  # the exporter's optimiser drops a scalar of 1e-8 or less
    normalised = (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()).to(dtype)
    return [_add(normalised if weight is None else normalised * weight, bias), total]


def _softmax(call: Softmax) -> list[Tensor]:
    return [call.x.softmax(call.dim)]


def _rope(call: Rope) -> list[Tensor]:
    if call.transposed:
        _refuse("rope's gradient", "export the forward pass alone")
    cos, sin = (x[:, None] if x.dim() == 3 else x for x in (call.cos, call.sin))
    rotated = cos.shape[-1]
    x, half = call.x[..., :rotated], rotated // 2
    if call.interleaved:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-x[..., half:], x[..., :half]), -1)
    result = (x * cos + turned * sin).to(x.dtype)
    if rotated != call.x.shape[-1]:
        result = torch.cat((result, call.x[..., rotated:]), -1)
    return [result]


def _linear_cross_entropy(call: HeadLoss) -> list[Tensor]:
    logits = _soft_cap(_add(call.x @ call.weight.T, call.bias).float(), call.softcap)
    logarithms, classes = logits.log_softmax(1), call.target.clamp(0, call.weight.shape[0] - 1)
    losses = -logarithms.gather(1, classes[:, None])[:, 0]
    if call.smoothing:
        losses = (1 - call.smoothing) * losses - call.smoothing * logarithms.mean(1)
    # A target that is no class makes a NaN, as on the GPU. ONNX would count -1 from the end.
    losses = losses.where(classes == call.target, math.nan)
    losses = losses.where(call.target != call.ignore_index, 0)
    return [losses.sum() if call.summed else losses]


FORMS: dict[type[Operator], Callable[[Any], list[Tensor]]] = {
    Gemm: _gemm,
    GatedLinear: _gated_linear,
    Attention: _attention,
    Norm: _norm,
    AddNorm: _norm,
    Softmax: _softmax,
    Rope: _rope,
    HeadLoss: _linear_cross_entropy,
}

_IN_16_BITS = "export the model in float16 or bfloat16, and quantise the ONNX file"
_NORM = "a norm with an 8-bit out_dtype", _IN_16_BITS
REFUSED = {
    "scaled_gemm": ("scaled_gemm", _IN_16_BITS),
    "quantize": ("quantize", _IN_16_BITS),
    "fp8_linear": ("a layer that trains in FP8", "call restore_linears first"),
    "quantized_norm": _NORM,
    "quantized_add_norm": _NORM,
    "packed_linear": ("a QuantizedWeight", _IN_16_BITS),
    "unpack": ("a QuantizedWeight's dequantize()", "call it once before the export"),
    "grouped_gemm": ("grouped_gemm", "call linear for each group, or gemm on a padded batch"),
}
