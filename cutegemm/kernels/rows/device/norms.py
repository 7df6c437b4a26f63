"""RMSNorm and LayerNorm, and their gradients. LayerNorm is RMSNorm of a row less its mean."""

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int64

from cutegemm.kernels.parts.narrowing import round_to, scale_of
from cutegemm.kernels.rows.device.block import Block, loop, select, when
from cutegemm.kernels.rows.device.reducer import MAXIMUM, SUM, Reducer
from cutegemm.kernels.rows.device.row import Part, Row, Term, chunk_at, widen
from cutegemm.kernels.rows.device.sums import ColumnSums


def forward(block: Block) -> None:
    types, row, reducer = block.spec.types, Row(block, Row.first_index(block)), Reducer(block)
    dtype, share = types.get("sum", types["x"]), cute.arch.rcp_approx(Float32(block.width))
    if block.spec.early:  # in a model they come from memory, and x from L2
        when(block.index == 0, row.prefetch, "weight", "bias")
    block.begin()
    row.fetch("x", "residual", *("weight", "bias") * block.spec.early)
    reducer.await_setup()

    def rounded(values: cute.TensorSSA) -> cute.TensorSSA:
        """What is computed from a sum or a result is the same as if that had been stored."""
        return widen(round_to(values, dtype))

    def summed(part: Part) -> cute.TensorSSA:
        return rounded(part["x"] + part["residual"]) if "residual" in types else part["x"]

    if "sum" in types:
        for part in row.parts():
            part.store("sum", summed(part))
    centred = _centre(row, reducer, summed, dtype)
    (squares,) = row.reduce(reducer, SUM, lambda part: centred(part) * centred(part))
    rstd = cute.math.rsqrt(squares * share + block.eps)
    if not block.spec.early:  # until now they would only have taken registers
        row.fetch("weight", "bias")

    def normalised(part: Part) -> cute.TensorSSA:
        values = centred(part) * rstd
        values = values * part["weight"] if "weight" in types else values
        return values + part["bias"] if "bias" in types else values

    if "scales" in types:
        (peak,) = row.reduce(reducer, MAXIMUM, lambda p: cute.math.absf(rounded(normalised(p))))
        scale = scale_of(peak, types["out"])
        is_first = row.inside & (block.lane == 0) & (block.rank == 0)
        when(is_first, chunk_at(row.starts["scales"], "float32", 1).fill, scale)
        factor = 1.0 / scale
    for part in row.parts():
        values = normalised(part)
        part.store("out", rounded(values) * factor if "scales" in types else values)


def backward(block: Block) -> None:
    """The statistics are computed again, which costs no traffic. Each block takes many rows."""
    reducer, sums = Reducer(block), ColumnSums(block)
    first, step = (Int64(x) * block.tiling.levels for x in (block.index, block.tiling.clusters))
    block.begin()
    reducer.await_setup()
    # All levels make the same number of rounds, since they meet at the block's barrier.
    for top in loop(first, block.geometry.rows, step):
        row, following = (Row(block, top + block.level + i * step) for i in range(2))
        row.fetch("x", "grad", "weight", "grad_sum")
        # The registers cannot hold the next row too, so it waits in L2.
        when(following.inside, following.prefetch, "x", "grad", "grad_sum")
        _differentiate(row, reducer, sums, is_first=top == first)
    sums.finish()


def _differentiate(row: Row, reducer: Reducer, sums: ColumnSums, is_first: Boolean) -> None:
    types, share = row.spec.types, cute.arch.rcp_approx(Float32(row.block.width))
    centred = _centre(row, reducer, lambda part: part["x"], types["x"])

    def weighted(part: Part) -> cute.TensorSSA:
        return part["grad"] * part["weight"] if "weight" in types else part["grad"]

    terms = [lambda p: centred(p) * centred(p), lambda p: centred(p) * weighted(p)]
    terms += [weighted] * row.spec.kind.startswith("layer")
    variance, covariance, *means = (x * share for x in row.reduce(reducer, SUM, *terms))
    # A row past the end is zeros, which must add no NaN to the sums even if eps is 0.
    rstd = select(row.inside, cute.math.rsqrt(variance + row.block.eps), 0.0)
    slope = covariance * rstd
    for part in row.parts():
        normalised = centred(part) * rstd
        sums.add(part, is_first, grad_weight=part["grad"] * normalised, grad_bias=part["grad"])
        values = weighted(part) - normalised * slope
        values = (values - means[0] if means else values) * rstd
        part.store("out", values + part["grad_sum"] if "grad_sum" in types else values)


def _centre(row: Row, reducer: Reducer, term: Term, dtype: str) -> Term:
    """Return the term less its mean, for LayerNorm."""
    if not row.spec.kind.startswith("layer"):
        return term
    width = Float32(row.block.width)
    (total,), share = row.reduce(reducer, SUM, term), cute.arch.rcp_approx(width)
    estimate = cute.math.fma(total, share, Float32(0.0))  # rounded, and never fused into a sum
    if dtype == "float32":  # whose sum is rounded, which shows beside a small deviation
        (remainder,) = row.reduce(reducer, SUM, lambda part: term(part) - estimate)
    else:
        remainder = cute.math.fma(estimate, -width, total)
    mean = cute.math.fma(remainder, share, estimate)
    return lambda part: term(part) - mean
