"""Tensors with every kind of stride that torch allows, and calls made of them."""

import math

import torch
from hypothesis import strategies as st
from reference import integers


@st.composite
def strided(draw, shape, device, dtype=torch.bfloat16, writable=False):
    """Small integers, permuted, padded, stepped, offset or expanded within a buffer of NaN."""
    order = list(reversed(range(len(shape))))
    if draw(st.booleans()):
        order = draw(st.permutations(order))
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dimension in order:
        if writable or draw(st.integers(0, 7)):
            multiple = draw(st.sampled_from([1, 1, 8, 8, 24]))
            strides[dimension] = step
            step = math.ceil(max(step * shape[dimension], 1) / multiple) * multiple
    offset = draw(st.sampled_from([0, 0, 0, 1, 8]))
    buffer = torch.full((offset + step,), torch.nan, dtype=dtype, device=device)
    distinct = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
    buffer.as_strided(distinct, strides, offset).copy_(
        integers(*distinct, dtype=dtype, device=device)
    )
    return buffer.as_strided(shape, strides, offset)


@st.composite
def gemm_arguments(draw, device, sizes):
    """Keywords for gemm, with vectors, batches and broadcasting."""

    def thinned(shape):
        kept = shape[draw(st.integers(0, len(shape))) :] if draw(st.booleans()) else shape
        return tuple(size if draw(st.integers(0, 3)) else 1 for size in kept)

    m, n, k = draw(sizes), draw(sizes), draw(sizes)
    batch = tuple(draw(st.lists(st.integers(1, 3), max_size=4)))
    a_shape = (*thinned(batch), m, k) if draw(st.integers(0, 7)) else (k,)
    b_shape = (*thinned(batch), k, n) if draw(st.integers(0, 7)) else (k,)
    shape = (torch.empty(a_shape, device="meta") @ torch.empty(b_shape, device="meta")).shape
    arguments = {"a": draw(strided(a_shape, device)), "b": draw(strided(b_shape, device))}
    if draw(st.booleans()):
        arguments["out"] = draw(strided(shape, device, writable=True))
    if draw(st.booleans()):
        arguments["c"] = draw(strided(thinned(shape), device))
        arguments["bias"] = draw(
            strided(thinned(shape) if draw(st.booleans()) else shape[-1:], device)
        )
    return arguments


def exact_result(a, b, c=0, bias=0, out=None):
    c, bias = (torch.as_tensor(term).double() for term in (c, bias))
    return (a.double() @ b.double() + c + bias).to(a.dtype)
