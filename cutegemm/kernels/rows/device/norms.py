"""RMSNorm and LayerNorm, and their gradients. LayerNorm is RMSNorm of a row less its mean."""

import cutlass.cute as cute
from cutlass import Float32, Int64

from cutegemm.kernels.parts.narrowing import round_to, scale_of
from cutegemm.kernels.rows.device.block import Block, loop, select, when
from cutegemm.kernels.rows.device.reducer import MAXIMUM, SUM, Reducer
from cutegemm.kernels.rows.device.row import Part, Row, Term, chunk_at, widen
from cutegemm.kernels.rows.device.sums import ColumnSums


def forward(block: Block) -> None:
    types, row, reducer = block.spec.types, Row(block, Row.first_index(block)), Reducer(block)
    dtype, share = types.get("sum", types["x"]), 1.0 / Float32(block.width)
    if block.spec.knob("prefetch", True):
        when(block.index == 0, _prefetch_parameters, row)
    block.begin()
    row.fetch("x", "residual")
    if block.spec.knob("early", False):
        row.fetch("weight", "bias")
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
    if not block.spec.knob("early", False):
        row.fetch("weight", "bias")

    def normalised(part: Part) -> cute.TensorSSA:
        values = centred(part) * rstd
        values = values * part["weight"] if "weight" in types else values
        return values + part["bias"] if "bias" in types else values

    if "scales" in types:
        (peak,) = row.reduce(
            reducer, MAXIMUM, lambda part: cute.math.absf(rounded(normalised(part)))
        )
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
    first, step = Row.first_index(block), Int64(block.tiling.clusters) * block.tiling.levels
    ahead = Row(block, first)
    block.begin()
    mode = block.spec.knob("ahead", "registers")
    names = ("x", "grad", "grad_sum") if mode == "all" else ("x", "grad")
    if mode in ("registers", "all"):
        ahead.fetch(*names)
    reducer.await_setup()
    # All levels make the same number of rounds, since they meet at the block's barrier.
    for top in loop(first - block.level, block.geometry.rows, step):
        row, following = Row(block, top + block.level), Row(block, top + block.level + step)
        row.held |= ahead.held
        row.fetch(*(x for x in ("x", "grad", "weight", "grad_sum") if x not in row.held))
        if mode in ("registers", "all"):
            following.fetch(*names)
        elif mode == "l2":
            part = Part(following, 0)
            for name in ("x", "grad", "grad_sum"):
                for i in range(block.spec.chunks * (name in block.spec.types)):
                    when(
                        part.inside(i),
                        cute.arch.prefetch,
                        part.chunk(name, i).iterator.llvm_ptr,
                        cache_level="L2",
                    )
        _differentiate(row, reducer, sums, is_first=top < step)
        for name, registers in following.held.items():
            ahead.held[name].store(registers.load())
    sums.finish()


def _differentiate(row: Row, reducer: Reducer, sums: ColumnSums, is_first: bool) -> None:
    types, share = row.spec.types, 1.0 / Float32(row.block.width)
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
        values = weighted(part) - normalised * slope
        values = (values - means[0] if means else values) * rstd
        part.store("out", values + part["grad_sum"] if "grad_sum" in types else values)
        sums.add(part, is_first, grad_weight=part["grad"] * normalised, grad_bias=part["grad"])


def _centre(row: Row, reducer: Reducer, term: Term, dtype: str) -> Term:
    """Return the term less its mean, for LayerNorm."""
    if not row.spec.kind.startswith("layer"):
        return term
    width = Float32(row.block.width)
    mean = row.reduce(reducer, SUM, term)[0] / width
    if dtype == "float32":  # whose sum is rounded, which shows beside a small deviation
        mean += row.reduce(reducer, SUM, lambda part: term(part) - mean)[0] / width
    return lambda part: term(part) - mean


def _prefetch_parameters(row: Row) -> None:
    """In a model they come from memory, and x from L2. A prefetch may precede a write."""
    part = Part(row, 0)
    for name in ("weight", "bias"):
        for i in range(row.spec.chunks * (name in row.spec.types)):
            address = part.chunk(name, i).iterator.llvm_ptr
            when(part.inside(i), cute.arch.prefetch, address, cache_level="L2")
