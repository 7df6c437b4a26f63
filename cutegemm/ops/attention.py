"""`attention` and its gradient. attention_call.py has what the two operators share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from cutegemm import torch_private
from cutegemm.kernels.attention.arguments import MAX_LENGTH
from cutegemm.kernels.attention.planner import backward_passes, list_specs
from cutegemm.kernels.attention.spec import PassName, Signature
from cutegemm.ops.attention_call import AttentionCall, like_heads
from cutegemm.ops.attention_reference import attend, attend_backward
from cutegemm.ops.define import define
from cutegemm.ops.operator import Output, as_scalar, check_tensor, refuse_gradient
from cutegemm.ops.splits import Split
from cutegemm.runtime.cache import fetch_kernels, load_kernels


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = True,
    bottom_right: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    cu_seq_q: Tensor | None = None,
    cu_seq_k: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`softmax(scale * q @ k.mT + attn_mask) @ v`, as `F.scaled_dot_product_attention`.

    A query that may see no key gets zeros. Gradients flow to q, k and v, except from a cache.

    Args:
        q, k, v: (batch, heads, length, width), float16 or bfloat16. A width is a multiple of 8, up
            to 256. k and v may have fewer heads than q, unless `enable_gqa` is False.
        attn_mask: Anything that broadcasts to the scores: True where a key is seen, or an addend.
        dropout_p: It has to be 0.
        is_causal: Query i sees the keys up to i.
        scale: By default one over the square root of q's width.
        bottom_right: For `is_causal` and `window`, the last query stands at the last key.
        window: How many keys a query sees to its left and to its right. None is no limit.
        softcap: A scaled score s becomes `softcap * tanh(s / softcap)`, before the mask.
        cu_seq_q, cu_seq_k: For sequences that are packed into a batch of 1, where each starts and
            where the last ends: int32, on the GPU.
        kv_lengths: How many keys each sequence has in a cache: int32, on the GPU.
        block_table: With `kv_lengths`, each sequence's pages: int32, (sequences, most pages). k
            and v are then (pages, heads, page size, width).
        return_lse: Also return each query's log-sum-exp: float32, (batch, heads, length).
    """
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p}: pass 0, or call torch's attention")
    check_tensor("q", q)
    check_tensor("k", k)
    check_tensor("v", v)
    batch = None
    has_lengths = cu_seq_q is not None or kv_lengths is not None or block_table is not None
    if not has_lengths and not (q.dim() == k.dim() == v.dim() == 4 and _share_batch(q, k, v)):
        batch, (q, k, v, attn_mask) = _as_one_batch(q, k, v, attn_mask)
    if not enable_gqa and min(q.dim(), k.dim()) > 1 and k.shape[1] not in (1, q.shape[1]):
        raise ValueError(f"q has {q.shape[1]} heads and k has {k.shape[1]}: pass enable_gqa=True")
    if scale is not None and (scale := _factor("scale", scale)) <= 0:
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)  # the softmax's maximum assumes the sign
    left, right = _window(window)
    lengths = cu_seq_q, cu_seq_k, kv_lengths, block_table
    band = left, 0 if is_causal else right, bool(bottom_right)
    fields = q, k, v, attn_mask, *lengths, scale or 0.0, _softcap(softcap), *band
    out, lse = ATTENTION.call(fields)[:2]
    if batch is not None:
        out, lse = out.view(*batch, *out.shape[2:]), lse.view(*batch, lse.shape[2])
    return (out, lse) if return_lse else out


def warm_up_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    softcap: float | None = None,
    cu_seq_q: Tensor | None = None,
    cu_seq_k: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
) -> int:
    """Compile, in parallel, every kernel that such calls need at any sizes, and count them.

    These are the arguments of `attention` that decide its kernels. Only their types and widths
    matter, and which are given, so meta tensors will do and no GPU is needed. If q, k or v requires
    a gradient, the backward passes are compiled too.
    """
    lengths, cap = (cu_seq_q, cu_seq_k, kv_lengths, block_table), _softcap(softcap)
    call = Attention(q, k, v, attn_mask, *lengths, 0.0, cap, MAX_LENGTH, MAX_LENGTH, False)
    call.validate()
    signature = call.problem().signature
    trains = any(x.requires_grad for x in (q, k, v)) and call.needs_saved_outputs()
    passes = "forward", *(backward_passes(signature) if trains else ())
    specs = [spec for name in passes for spec in list_specs(signature, name)]
    prepare = load_kernels if q.is_cuda else fetch_kernels
    prepare(specs)  # loading starts the driver, and fetching does not
    return len(specs)


def _factor(name: str, value: Any) -> float:
    """The kernels need it, and its reciprocal, as ordinary float32 numbers."""
    if (value := as_scalar(name, value)) and not 1e-30 <= abs(value) <= 1e30:
        raise ValueError(f"{name} is {value}: pass a number of a size from 1e-30 to 1e30")
    return value


def _softcap(softcap: Any) -> float:
    if softcap is not None and _factor("softcap", softcap) <= 0:
        raise ValueError(f"softcap is {softcap}: pass a positive number, or None")
    return float(softcap or 0)


def _window(window: Any) -> tuple[int, int]:
    if window is None:
        return MAX_LENGTH, MAX_LENGTH
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not is_pair or not all(x is None or (isinstance(x, int) and x >= 0) for x in window):
        raise ValueError(
            f"window is {window!r}: pass (left, right), each a number of keys, or None for no limit"
        )
    left, right = (MAX_LENGTH if x is None else min(x, MAX_LENGTH) for x in window)
    return left, right


def _share_batch(q: Tensor, k: Tensor, v: Tensor) -> bool:
    (batch, heads, _, _), (kv_batch, kv_heads, _, _) = q.shape, k.shape
    return batch == kv_batch == v.shape[0] and heads >= kv_heads == v.shape[1]


def _as_one_batch(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> tuple[tuple, list[Any]]:
    """Broadcast and flatten as torch's attention would. Also return the result's leading sizes."""
    shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
    if min(q.dim(), k.dim(), v.dim()) < 2:
        raise ValueError(f"q, k and v have shapes {shapes}: pass (batch, heads, length, width)")
    rank = max(q.dim(), k.dim(), v.dim())
    q, k, v = (x[(None,) * (max(rank, 4) - x.dim())] for x in (q, k, v))
    try:
        *batch, kv_heads = torch.broadcast_shapes((*q.shape[:-3], 1), k.shape[:-2], v.shape[:-2])
        heads = kv_heads if q.shape[-3] == 1 else q.shape[-3]
        if isinstance(mask, Tensor) and mask.dim() > 3:
            mask = mask.expand(*batch, *mask.shape[-3:]).flatten(0, -4)
    except RuntimeError:
        raise ValueError(
            f"q, k and v have shapes {shapes}, whose batches and heads do not broadcast with each "
            "other or with attn_mask: make each size equal, or 1"
        ) from None
    pairs = ((q, heads), (k, kv_heads), (v, kv_heads))
    flat = [x.expand(*batch, count, *x.shape[-2:]).flatten(0, -4) for x, count in pairs]
    return (*batch, heads)[len(batch) + 3 - rank :], [*flat, mask]


@dataclass(slots=True)
class Attention(AttentionCall):
    name = "attention"
    results = 2
    saved_outputs = 1  # what rounding has dropped from the log-sum-exp
    written: ClassVar = ("out", "lse", "lse_rest")

    def outputs(self) -> list[Output]:
        per_query = Output.row_major(self.q.shape[:3], torch.float32)
        return [like_heads(self.q, self.v.shape[3]), *[per_query] * (1 + self.saves)]

    def reference(self) -> list[Tensor]:
        return attend(self)[: 2 + self.saves]

    def passes(self, signature: Signature) -> tuple[PassName, ...]:
        return ("forward",)

    def flops(self) -> int:
        """Hidden scores count too, as they do for torch's attention."""
        return 2 * self.count_scores() * (self.q.shape[3] + self.v.shape[3])

    def autocast(self) -> tuple[str, ...]:
        return "q", "k", "v"

    def splits(self) -> Iterator[Split]:
        """Any sequence may read any page. Queries have to be on the rank of their group's keys."""
        by_sequence = ("q", "kv_lengths", *(("k", "v") if self.block_table is None else ()))
        yield Split(0, dict.fromkeys((*by_sequence, "block_table"), 0) | {"attn_mask": -4})
        groups = None if self.k.shape[1] in (1, self.q.shape[1]) else self.k.shape[1]
        yield Split(1, {"q": 1, "k": 1, "v": 1, "attn_mask": -3}, groups)

    def as_aten(self) -> tuple:
        return torch_private.flash_attention.default, self.q, self.k, self.v

    def needs_saved_outputs(self) -> bool:
        if self.kv_lengths is not None:
            refuse_gradient("attention on a cache", "pack the sequences and pass cu_seq_k")
        return True

    def save(self, ctx: Any, needs: Any, outputs: list[Tensor]) -> None:
        if needs.attn_mask:
            refuse_gradient("attention's attn_mask", "call torch's attention")
        tensors = self.q, self.k, self.v, self.attn_mask, self.cu_seq_q, self.cu_seq_k
        ctx.save_for_backward(*tensors, *outputs)
        ctx.settings = self.scale, self.softcap, self.left, self.right, self.bottom_right

    @classmethod
    def backward(cls, ctx: Any, needs: Any, *grads: Any) -> dict[str, Tensor | None]:
        *inputs, out, lse, lse_rest = ctx.saved_tensors
        grad = torch.zeros_like(out) if grads[0] is None else grads[0]
        fields = *inputs, None, None, *ctx.settings, out, lse, lse_rest, grad, grads[1]
        return dict(zip("qkv", ATTENTION_BACKWARD.call(fields), strict=True))


@dataclass(slots=True)
class AttentionBackward(AttentionCall):
    name = "attention_backward"
    results = 3
    written: ClassVar = ("dq", "dk", "dv")

    result: Tensor
    lse: Tensor
    lse_rest: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None

    def check(self) -> None:
        AttentionCall.check(self)
        if self.kv_lengths is not None:
            raise ValueError("kv_lengths is given, and a cache has no gradient: pass None")
        per_query = tuple(self.q.shape[:3])
        like_out, like_lse = (
            ((*per_query, self.v.shape[3]), self.q.dtype),
            (per_query, torch.float32),
        )
        wanted = dict.fromkeys(("result", "grad_out"), like_out)
        wanted |= dict.fromkeys(("lse", "lse_rest", "grad_lse"), like_lse)
        for name, x in self.tensors():
            if name in wanted and (x.shape, x.dtype) != wanted[name]:
                raise ValueError(f"{name} is {x.dtype} of {tuple(x.shape)}: pass {wanted[name]}")

    def outputs(self) -> list[Output]:
        return [like_heads(x, x.shape[3]) for x in (self.q, self.k, self.v)]

    def reference(self) -> list[Tensor]:
        return attend_backward(self, self.grad_out, self.grad_lse)

    def passes(self, signature: Signature) -> tuple[PassName, ...]:
        return backward_passes(signature)

    def flops(self) -> int:
        return 2 * self.count_scores() * (3 * self.q.shape[3] + 2 * self.v.shape[3])

    def needs_saved_outputs(self) -> bool:
        refuse_gradient("attention's gradient", "take second derivatives with torch's attention")


ATTENTION, ATTENTION_BACKWARD = define(Attention), define(AttentionBackward)
