"""Calls of every operator. A letter names each dimension of a tensor, as in einsum."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch.distributed.tensor import DTensor

import cutegemm as cg
from cutegemm.ops.chained_gemm import chained_gemm
from cutegemm.ops.joined_linear import JOINED_LINEAR
from cutegemm.ops.packed_linear import packed_linear

# Over four ranks, 5, 6 and 9 leave an empty shard. Over two, the odd sizes are uneven.
SIZES = {"b": 3, "m": 5, "n": 9, "k": 6, "h": 7, "d": 8, "r": 4, "s": 11, "g": 4, "q": 8, "1": 1}
SIZES |= {"2": 2, "6": 6, "K": 512, "N": 512, "U": 384, "3": 3, "o": 2, "T": 128}


class Case(NamedTuple):
    call: Callable
    tensors: str  # "name:letters" for each
    free: str  # the letters along which the call and its gradient need no collective
    trains: bool = True

    def dimensions(self):
        return dict(each.split(":") for each in self.tensors.split())

    def make(self):
        made = {}
        for name, letters in self.dimensions().items():
            shape = [SIZES[x] for x in letters]
            made[name] = MAKERS.get(name, lambda shape: torch.randn(shape).half())(shape)
        return made


def _targets(shape):
    """Only the first shards have ignored targets, so the ranks' counts differ."""
    target = torch.randint(SIZES["n"], shape)
    target[0] = target[:, :2] = -100
    return target


def _int32(*values):
    return lambda shape: torch.tensor(values, dtype=torch.int32).view(shape)


def _eights(shape):
    return torch.randint(-3, 4, shape).to(torch.int8)


def _scaled(a8, b8, scale_a, scale_b, call=cg.scaled_gemm, **rest):
    def as_floats(x, **where):  # gloo moves no FP8
        return move(x.float(), **where).to(x.dtype)

    move, (a, b) = DTensor.redistribute, (x.to(torch.float8_e4m3fn) for x in (a8, b8))
    with mock.patch.object(DTensor, "redistribute", as_floats):
        return call(a, b, scale_a=scale_a, scale_b=scale_b, out_dtype=torch.float16, **rest)


def _int8_weight():
    return cg.QuantizedWeight.from_float(torch.linspace(-1, 1, 72).view(9, 8).half(), "int8")


def _packed(x, packed, bias):
    return packed_linear(x, packed, _int8_weight().encoding.packing, SIZES["n"], bias=bias)


MAKERS = {
    "target": _targets,
    "attn_mask": lambda shape: torch.rand(shape) < 0.8,
    "indices": lambda shape: torch.randint(SIZES["r"], shape),
    "offs": _int32(1, 1, 4),
    "kv_lengths": _int32(3, 11, 7),
    "block_table": _int32(3, 0, 1, 2, 2, 0),
    "cu_seq_q": _int32(0, 2, 5),
    "cu_seq_k": _int32(0, 7, 11),
    "packed": lambda _: _int8_weight().packed,
    **dict.fromkeys(("a8", "b8"), _eights),
    **dict.fromkeys(("scale_a", "scale_b"), lambda shape: torch.rand(shape) + 0.5),
}
LAYER, HEAD = "x:bmk weight:nk bias:n", "x:bmk weight:nk bias:n target:bm"
HEADS = "q:bhmd k:bhsd v:bhsd"

CASES = {
    "linear": Case(cg.linear, f"{LAYER} residual:bmn", "bmnk"),
    "gelu": Case(partial(cg.linear, activation="gelu"), LAYER, "bmn"),
    "gamma": Case(cg.linear, f"{LAYER} gamma:n", "bmn"),
    "post_residual": Case(cg.linear, f"{LAYER} post_residual:bmn", "bmn"),
    "gemm": Case(partial(cg.gemm, alpha=0.5, beta=2), "a:mk b:kn bias:m1 c:1n", "mnk"),
    "batches": Case(cg.gemm, "a:b1mk b:hkn c:hmn", "bhmnk"),
    "vector a": Case(cg.gemm, "a:k b:bkn bias:n", "bnk"),
    "vector b": Case(cg.gemm, "a:bmk b:k bias:m", "bmk"),
    "gated": Case(cg.gated_linear, "x:bmk w_gate:nk w_up:nk b_gate:n b_up:n", "bmn"),
    "mlp": Case(cg.mlp, "x:bmk w_in:hk w_out:nh b_in:h b_out:n residual:bmn", "bmh"),
    "conv": Case(
        partial(cg.conv2d, stride=2, activation="relu"), "x:bkmh weight:nk32 bias:n", "bn"
    ),
    "experts": Case(cg.experts, "x:bmd gate_up:r6d down:rd3 indices:bm2 weights:bm2", "bm"),
    "groups of m": Case(cg.grouped_gemm, "a:mk b:3kn offs:3", "nk"),
    "groups of n": Case(cg.grouped_gemm, "a:3mk b:kn offs:3", "mk"),
    "groups of k": Case(cg.grouped_gemm, "a:mk b:kn offs:3", "mn"),
    "no groups": Case(partial(cg.grouped_gemm, offs=None), "a:bmk b:bkn", "bmnk"),
    "row scales": Case(_scaled, "a8:mk b8:kn scale_a:m1 scale_b:1n bias:n", "mnk", False),
    "scaled relu": Case(
        partial(_scaled, activation="relu"), "a8:mk b8:kn scale_a:1 scale_b:1 c:mn", "mn", False
    ),
    "block scales": Case(_scaled, "a8:mK b8:KN scale_a:mg scale_b:gr", "m", False),
    "odd blocks": Case(_scaled, "a8:mU b8:UU scale_a:m3 scale_b:33", "m", False),
    "scaled groups": Case(
        partial(_scaled, call=cg.grouped_gemm),
        "a8:mk b8:3kn scale_a:m scale_b:3n offs:3",
        "nk",
        False,
    ),
    **{
        f"quantize {recipe}": Case(
            partial(cg.quantize, dtype=torch.int8, recipe=recipe), "x:bUK", free, False
        )
        for recipe, free in {"tensor": "", "row": "bU", "1x128": "bUK", "128x128": "bK"}.items()
    },
    "chain": Case(
        lambda a, b, t0: chained_gemm(a, b, "tanh(x) * t0", t0), "a:mk b:kn t0:n", "mn", False
    ),
    "joined": Case(
        lambda a, b, b1: JOINED_LINEAR.call((a, b, b1, b, None, None, None)),
        "a:md b:qd b1:qd",
        "m",
        False,
    ),
    "packed": Case(_packed, "x:bmd packed: bias:n", "bm"),
    "attention": Case(partial(cg.attention, is_causal=True, return_lse=True), HEADS, "bh"),
    "masked": Case(cg.attention, f"{HEADS} attn_mask:h1s", "bh"),
    "grouped heads": Case(cg.attention, "q:bqmd k:bgsd v:bgsd attn_mask:b1ms", "b"),
    "odd groups": Case(cg.attention, "q:b6md k:b3sd v:b3sd", "b"),
    "two groups": Case(cg.attention, "q:bqmd k:b2sd v:b2sd", "b"),
    "one group": Case(cg.attention, "q:bhmd k:b1sd v:b1sd", "bh"),
    "packed sequences": Case(cg.attention, "q:1hmd k:1hsd v:1hsd cu_seq_q:3 cu_seq_k:3", "h"),
    "cache": Case(cg.attention, f"{HEADS} kv_lengths:b", "bh", False),
    "pages": Case(cg.attention, "q:bhmd k:ghqd v:ghqd kv_lengths:b block_table:bo", "bh", False),
    "layer_norm": Case(cg.layer_norm, "x:bmn weight:n bias:n residual:bmn", "bm"),
    "rms_norm": Case(cg.rms_norm, "x:bmn weight:n", "bm"),
    "8-bit norm": Case(partial(cg.rms_norm, out_dtype=torch.int8), "x:bmn weight:n", "bm", False),
    "softmax": Case(partial(cg.softmax, dim=-2), "x:bmn", "bn"),
    "rope": Case(cg.rope, "x:bhmd cos:mr sin:mr", "bhm"),
    "rope by batch": Case(cg.rope, "x:bhmd cos:bmr sin:bmr", "bhm"),
    "mean loss": Case(cg.linear_cross_entropy, HEAD, ""),
    "summed loss": Case(partial(cg.linear_cross_entropy, reduction="sum"), HEAD, ""),
    "losses": Case(partial(cg.linear_cross_entropy, reduction="none"), HEAD, "bm"),
}
# Dimensions that count groups or blocks of others are sharded together with those.
TOGETHER = {"grouped heads": ["qg"], "block scales": ["Kg", "Nr"]}
WRONG_TOGETHER = {"odd groups": ["63"], "two groups": ["q2"], "odd blocks": ["U3"]}
