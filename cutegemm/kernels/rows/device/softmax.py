"""Softmax and its gradient."""

import cutlass.cute as cute

from cutegemm.kernels.parts.activations import LOG2_E
from cutegemm.kernels.rows.device.block import Block
from cutegemm.kernels.rows.device.reducer import MAXIMUM, SUM, Reducer
from cutegemm.kernels.rows.device.row import Part, Row


def forward(block: Block) -> None:
    row, reducer = _fetch(block, "x")
    (maximum,) = row.reduce(reducer, MAXIMUM, lambda part: part["x"])

    def weights(part: Part) -> cute.TensorSSA:
        """One fma could subtract and scale, but beside a huge maximum its error overflows."""
        return cute.math.exp2((part["x"] - maximum) * LOG2_E, fastmath=True)

    factor = cute.arch.rcp_approx(*row.reduce(reducer, SUM, weights))
    for part in row.parts():
        part.store("out", weights(part) * factor)


def backward(block: Block) -> None:
    """x is the softmax's result."""
    row, reducer = _fetch(block, "x", "grad")
    (expected,) = row.reduce(reducer, SUM, lambda part: part["x"] * part["grad"])
    for part in row.parts():
        part.store("out", part["x"] * (part["grad"] - expected))


def _fetch(block: Block, *names: str) -> tuple[Row, Reducer]:
    row, reducer = Row(block, Row.first_index(block)), Reducer(block)
    block.begin()
    row.fetch(*names)
    reducer.await_setup()
    return row, reducer
