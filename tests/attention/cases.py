"""Calls of attention that are small enough to emulate, and the bound on their errors."""

import dataclasses
import math

import torch

from cutegemm.kernels.attention.arguments import MAX_LENGTH
from cutegemm.ops.attention import Attention, AttentionBackward
from cutegemm.ops.attention_reference import _chunks

NAN = math.nan
FLOAT32_NOISE = 1e-5  # in a sum of a few hundred terms of size 1


def make(
    batch=1, heads=(2, 2), lengths=(150, 200), widths=(64, 64), dtype=torch.bfloat16, **fields
):
    def normal(count, length, width):
        return torch.randn(batch, length, count, width).to(dtype).transpose(1, 2)

    tensors = {
        "q": normal(heads[0], lengths[0], widths[0]),
        "k": normal(heads[1], lengths[1], widths[0]),
        "v": normal(heads[1], lengths[1], widths[1]),
    }
    absent = dict.fromkeys(("attn_mask", "cu_seq_q", "cu_seq_k", "kv_lengths", "block_table"))
    band = {"left": MAX_LENGTH, "right": MAX_LENGTH, "bottom_right": False}
    return Attention(**tensors | absent | band | {"scale": 0.0, "softcap": 0.0} | fields)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def far_below_zero():
    """Sums of sixteenths are exact in float32 beside 60000, so the softmax alone can err."""
    call = make(lengths=(70, 140), scale=1.0)
    call.q.round_().div_(4)[..., 0] = 240
    call.k.mul_(4).round_().div_(4)[..., 0] = -250
    return call


def huge_logits():
    """Rounding the maximum times the scale would overflow a weight."""
    call = make(lengths=(70, 140), dtype=torch.float16)
    call.q.zero_()[..., :2] = 60000
    call.k.round_()[..., :2] = 0
    call.k[:, :, ::3, 0] = 60000
    return call


def climbing():
    """Each block of keys raises the maxima: some rows' by little, and others' hugely."""
    call = make(lengths=(70, 700), scale=1.0)
    call.q.round_().div_(4)[..., 0] = 2.0 ** (torch.arange(70) % 14 - 8)
    call.k.mul_(4).round_().div_(16)[..., 0] = torch.arange(700) // 4
    return call


def packed(**fields):
    """Empty sequences, rows outside every sequence, and NaN in the keys that none has."""
    call = make(heads=(4, 2), lengths=(290, 330), **fields)
    call.cu_seq_q, call.cu_seq_k = ints(2, 2, 150, 151, 160, 280), ints(1, 9, 140, 300, 300, 320)
    for x in (call.k, call.v):
        x[:, :, 320:], x[:, :, 0] = NAN, NAN
    return call


def counted(queries=1, heads=(8, 2), **fields):
    call = make(3, heads, (queries, 400), (128, 128), kv_lengths=ints(400, 0, 131), **fields)
    for i, length in enumerate(call.kv_lengths):
        call.k[i, :, length:], call.v[i, :, length:] = NAN, NAN
    return call


def paged(size=16, **fields):
    """Shuffled pages, with NaN in their unused slots and nonsense in the table's unused entries."""
    call, count = counted(**fields), 400 // size
    order = torch.randperm(3 * count)
    call.k, call.v = (
        x.unflatten(2, (count, size)).transpose(1, 2).flatten(0, 1)[order] for x in (call.k, call.v)
    )
    call.block_table = order.argsort().int().view(3, count)
    call.block_table[1], call.block_table[2, -(-131 // size) :] = -7, 2**30
    return call


def paged_and_packed():
    call = paged(40, right=0, bottom_right=True)
    call.q, call.cu_seq_q = torch.randn(1, 8, 75, 128).bfloat16(), ints(0, 1, 3, 73)
    return call


def causal_mask(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def blocks_mask():
    """Whole blocks that are hidden, between others that are shown, and rows that see nothing."""
    mask = torch.ones(2, 1, 200, 528, dtype=torch.bool)
    mask[0, :, :, 128:384], mask[1, :, :128] = False, False
    mask[..., 400:] &= torch.rand(200, 128) > 0.5
    return make(2, (2, 1), (200, 528), attn_mask=mask)


def speckled_mask(widths):
    """A boolean for each head and score, in whole vectors, with lengths that fill no tile."""
    return make(2, (4, 2), (101, 144), widths, attn_mask=torch.rand(2, 4, 101, 144) > 0.3)


def additive_mask(dtype, **fields):
    """A bias for each head, rows of the least finite number, and rows of -∞."""
    mask = torch.randn(1, 2, 150, 203).to(dtype).where(causal_mask(150, 203), -math.inf)
    mask[0, 0, 3], mask[0, 1, 5] = torch.finfo(dtype).min, -math.inf
    return make(lengths=(150, 203), attn_mask=mask, **fields)


def padding_mask():
    mask = torch.zeros(2, 1, 1, 400, dtype=torch.bfloat16)
    mask[1, ..., :270] = -math.inf
    return make(2, (4, 1), (2, 400), attn_mask=mask)


def cut_from_nans():
    """Slices of one packed projection, whose other columns and rows are NaN."""
    buffer = torch.full((2, 140, 3, 2, 88), NAN, dtype=torch.bfloat16)
    buffer[:, :131, :, :, 8:80] = torch.randn(2, 131, 3, 2, 72)
    q, k, v = buffer[:, :131, :, :, 8:80].permute(2, 0, 3, 1, 4)
    return make(q=q, k=k, v=v, right=0)


def unaligned():
    call = make()
    call.q = torch.randn(call.q.numel() + 1).bfloat16()[1:].view(call.q.shape)
    call.k = call.k.mT.contiguous().mT
    return call


def broadcast():
    call = make(2, (2, 1))
    call.k, call.v = call.k[:1].expand(2, -1, -1, -1), call.v[:, :, :1].expand(-1, -1, 200, -1)
    return call


CASES = {
    "ragged": lambda: make(2, (2, 2), (197, 197)),
    "causal, grouped": lambda: make(1, (4, 2), (270, 270), (128, 128), right=0),
    "one key": lambda: make(1, (3, 1), (5, 1)),
    "no key": lambda: make(1, (2, 2), (5, 0)),
    "from the bottom right": lambda: make(lengths=(300, 100), right=0, bottom_right=True),
    "window": lambda: make(lengths=(400, 400), left=130, right=3, scale=0.3),
    "soft cap": lambda: make(dtype=torch.float16, softcap=2.5, right=0),
    "far below zero": far_below_zero,
    "huge logits": huge_logits,
    "climbing": climbing,
    "narrow": lambda: make(widths=(8, 24), dtype=torch.float16),
    "cut from NaNs": cut_from_nans,
    "unequal widths": lambda: make(1, (7, 1), (40, 140), (192, 128), right=0, bottom_right=True),
    "wider values": lambda: make(widths=(64, 160)),
    "widest": lambda: make(1, (2, 1), (140, 170), (256, 256), right=0),
    "unaligned": unaligned,
    "broadcast": broadcast,
    "packed": packed,
    "packed, causal": lambda: packed(right=0, bottom_right=True),
    "counted": counted,
    "counted, in a window": lambda: counted(3, (6, 2), left=140, right=0, bottom_right=True),
    "paged": paged,
    "large pages": lambda: paged(200),
    "paged and packed": paged_and_packed,
    "mask of blocks": blocks_mask,
    "speckled mask": lambda: speckled_mask((64, 64)),
    "speckled mask, widest": lambda: speckled_mask((256, 256)),
    "mask by columns": lambda: make(attn_mask=causal_mask(150, 200).mT.contiguous().mT, left=90),
    "additive mask": lambda: additive_mask(torch.bfloat16),
    "float32 mask and cap": lambda: additive_mask(torch.float32, softcap=3.0),
    "padding mask": padding_mask,
}


def build(name, device="cpu"):
    torch.manual_seed(9527)
    call = CASES[name]()
    moved = {field: to_device(x, device) for field, x in call.tensors()}
    return dataclasses.replace(call, saves=True, **moved)


def to_device(x, device):
    """Move a tensor with its whole storage, so that its strides and its neighbours stay."""
    whole = x.new_empty(0).set_(x.untyped_storage()).to(device)
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


def gradient_of(call, outputs):
    """The backward call, with random gradients for the result and for the log-sum-exp."""
    fields = [getattr(call, field.name) for field in call.parameters()]
    return AttentionBackward(*fields, *outputs, *map(torch.randn_like, outputs[:2]))


def exact(call):
    return _in_float64(call).reference()


def _in_float64(call):
    wide = {name: x.double() for name, x in call.tensors() if x.is_floating_point()}
    return dataclasses.replace(call, **wide)


def assert_forward(call, outputs):
    out, lse, _ = exact(dataclasses.replace(call, saves=True))
    assert_near(outputs[0], out, roundings=2)
    torch.testing.assert_close(outputs[1].double(), lse, rtol=1e-6, atol=1e-4)


def assert_backward(call, grads):
    """A gradient is a sum of terms that cancel, so its own size does not bound its error.

    The yardstick is float64 with the roundings that any 16-bit kernel makes.
    """
    for grad, rounded, wanted in zip(grads, _with_roundings(call), exact(call), strict=True):
        errors, unavoidable = ((x.double() - wanted).square().mean(-1) for x in (grad, rounded))
        assert errors.mean() <= 1.5**2 * unavoidable.mean() + FLOAT32_NOISE**2
        assert errors.max() <= 3**2 * unavoidable.max() + FLOAT32_NOISE**2


def _with_roundings(call):
    """Round P, dS and the gradients, and take delta from the rounded result."""
    dtype, call = call.q.dtype, _in_float64(call)
    dq, dk, dv = map(torch.zeros_like, (call.q, call.k, call.v))
    deltas = (call.result * call.grad_out).sum(-1) - call.grad_lse
    scale = call.scale or call.q.shape[3] ** -0.5
    for chunk in _chunks(call):
        grad, delta = (
            x[chunk.queries].unflatten(1, chunk.q.shape[1:3]) for x in (call.grad_out, deltas)
        )
        grad_scores = chunk.weights * (grad @ chunk.v.mT - delta[..., None]) * chunk.slopes
        grad_scores = (grad_scores / scale).to(dtype).double() * scale
        dq[chunk.queries] = (grad_scores @ chunk.k).flatten(1, 2)
        dk[chunk.keys] += (grad_scores.mT @ chunk.q).sum(2)
        dv[chunk.keys] += (chunk.weights.to(dtype).double().mT @ grad).sum(2)
    return [x.to(dtype) for x in (dq, dk, dv)]


def _typical(x):
    return x.double().nan_to_num().square().mean().sqrt().item() if x.numel() else 0


def assert_near(found, wanted, roundings, each_row=True):
    """Each rounding to 16 bits errs by at most eps / 2, and by 0.29 eps in the root mean square.

    The whole tensor is held to that mean, and `each_row` to the worst case. That is no bound for a
    row whose terms cancel, as a gradient's do: `assert_backward` has the yardstick for those.
    """
    eps, errors, size = torch.finfo(found.dtype).eps, found.double() - wanted, _typical(wanted)
    assert errors.isfinite().all()
    assert _typical(errors) <= 0.29 * eps * math.sqrt(roundings) * size
    if each_row:
        rows = wanted.square().mean(-1).sqrt().clamp(min=size)
        assert (errors.square().mean(-1).sqrt() <= 0.5 * eps * roundings * rows).all()
        assert not found[(wanted == 0).all(-1)].any()
