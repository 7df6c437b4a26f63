"""Recognises a batch norm in inference, which arrives as `(x - mean) * factor * gain + shift`."""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cutegemm.backend.nodes import CAST, RESHAPING_VIEWS, aten, same_shape, source, value
from cutegemm.ops.product import DTYPES

ADD, MUL = aten.add.Tensor, aten.mul.Tensor


class BatchNorm(NamedTuple):
    result: Node
    arguments: tuple  # the mean, the variance, the gain, the shift and eps, as `Conv` takes them


def find_batch_norm(x: Node) -> BatchNorm | None:
    """`x` has its channels in dimension 1. Nothing else may read it, or any step on the way."""
    last, mean = _follow(_after_cast(x, torch.float32), aten.sub.Tensor)
    last, factor = _follow(last, MUL)
    if not (mean and factor and (spread := _variance_in(factor))):
        return None
    last, gain = _follow(last, MUL)
    last, shift = _follow(last, ADD)
    last = _after_cast(last, value(x).dtype)
    if value(last).dtype != value(x).dtype:
        return None
    return BatchNorm(last, (mean, spread[0], gain, shift, spread[1]))


def _after_cast(x: Node, dtype: torch.dtype) -> Node:
    user = next(iter(x.users), x)
    return user if len(x.users) == 1 and user.target is CAST and user.args[1] == dtype else x


def _follow(x: Node, target: Any) -> tuple[Node, Node | None]:
    """If x's only user combines it with a number for each channel, return it and that vector."""
    user, shape = next(iter(x.users), x), value(x).shape
    if len(x.users) != 1 or user.target is not target or user.args[0] is not x or user.kwargs:
        return x, None
    other, by_channel = user.args[1], (shape[1], *(1 for _ in shape[2:]))
    if not (isinstance(other, Node) and torch.is_tensor(value(other))):
        return x, None
    if not any(same_shape(value(other).shape, each) for each in (by_channel, (1, *by_channel))):
        return x, None
    vector = _as_stored(other, shape[1])
    return (user, vector) if vector else (x, None)


def _as_stored(node: Node, channels: Any) -> Node | None:
    """Look through the views and the widening of a vector."""
    found = None
    while True:
        if same_shape(value(node).shape, [channels]) and value(node).dtype in DTYPES:
            found = node
        widens = node.target is CAST and node.args[1] == torch.float32
        if not (widens or node.target in RESHAPING_VIEWS):
            return found
        node = source(node)


def _variance_in(factor: Node) -> tuple[Node, float] | None:
    """Take `1 / sqrt(variance + eps)` apart."""
    if factor.target is MUL and factor.args[1] == 1:
        factor = source(factor)
    is_quotient = factor.target is aten.reciprocal.default
    root = source(factor) if is_quotient else factor
    if root.target is not (aten.sqrt.default if is_quotient else aten.rsqrt.default):
        return None
    total = source(root)
    if total.target is not ADD or total.kwargs or not isinstance(eps := total.args[1], int | float):
        return None
    variance = _as_stored(source(total), value(total).shape[0])
    return (variance, float(eps)) if variance and math.isfinite(eps) else None
