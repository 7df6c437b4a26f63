"""The online softmax of Milakov and Gimelshein, on the rows of a wgmma's accumulator.

Weights are relative to a maximum that is raised only when a score passes it by far, as in
FlashAttention-4. Most blocks then need no reduction across lanes, and rescale nothing.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32

from cutegemm.kernels.parts.activations import LOG2_E
from cutegemm.kernels.parts.fragments import reduce_quad, row_indices

CHAINS = 2  # of a row's reduction, so that an instruction need not wait for the one before
SLACK = 6.0  # a weight may be 2 to this power
HUGE = 1024.0  # a maximum's logit, in bits, beyond which rounding it would change the weights


@dataclass(frozen=True)
class OnlineSoftmax:
    """A thread's two rows, as their blocks of scores go by. A logit is `scale` times a score."""

    scale: Float32  # which is positive
    maxima: cute.Tensor  # of the scores up to the last `raise_maxima`
    limits: cute.Tensor  # a score above this needs another
    offsets: cute.Tensor  # the maxima's logits in bits, negated
    sums: cute.Tensor  # of this thread's weights
    factors: cute.Tensor  # by which `raise_maxima` has shrunk all earlier weights

    @staticmethod
    def start(scale: Float32) -> "OnlineSoftmax":
        softmax = OnlineSoftmax(scale, *(cute.make_rmem_tensor(2, Float32) for _ in range(5)))
        softmax.maxima.fill(-math.inf)
        softmax.limits.fill(-math.inf)
        softmax.sums.fill(0.0)
        return softmax

    def is_outgrown(self, scores: cute.Tensor) -> Boolean:
        """Whether a block of scores needs `raise_maxima`. The whole warp gets the same answer."""
        above = [reduce_row(cute.arch.fmax, scores, row) > self.limits[row] for row in range(2)]
        return cute.arch.vote_any_sync(above[0] | above[1])

    def raise_maxima(self, scores: cute.Tensor) -> None:
        """Take a block of scores into the maxima. The first block always needs this.

        Only a row that has passed its own limit changes, or its bits would depend on other rows.
        `exponentiate` subtracts and scales in one fma, and so with the maximum's logit rounded.
        A huge maximum is subtracted here instead, exactly, and from every later block too.
        """
        to_bits = self.scale * LOG2_E
        for row in range(2):
            own = reduce_row(cute.arch.fmax, scores, row, self.maxima[row])
            highest = reduce_quad(own, cute.arch.fmax)
            maximum = either(highest > self.limits[row], highest, self.maxima[row])
            finite = finite_maximum(maximum)
            self.factors[row] = exp2((self.maxima[row] - finite) * to_bits)
            self.sums[row] *= self.factors[row]
            is_huge = cute.math.absf(finite * to_bits) > HUGE
            limit = maximum + SLACK * cute.arch.rcp_approx(to_bits)
            self.maxima[row], self.limits[row] = maximum, either(is_huge, -math.inf, limit)
            exact = either(is_huge, finite, 0.0)
            self.offsets[row] = (exact - finite) * to_bits
            for i in row_indices(scores, row):
                scores[i] -= exact

    def exponentiate(self, scores: cute.Tensor) -> None:
        """Turn the block of scores into weights, in place."""
        to_bits = self.scale * LOG2_E
        map_rows(scores, lambda x, row: exp2(cute.math.fma(x, to_bits, self.offsets[row])))
        for row in range(2):
            self.sums[row] = reduce_row(operator.add, scores, row, self.sums[row])

    def rescale(self, acc: cute.Tensor) -> None:
        """Bring sums of the earlier weights to the new maxima."""
        map_rows(acc, lambda x, row: x * self.factors[row])

    def totals(self) -> list[Float32]:
        """Return each whole row's sum of weights."""
        return [reduce_quad(self.sums[row], operator.add) for row in range(2)]


def map_rows(acc: cute.Tensor, function: Callable[[Float32, int], Float32]) -> None:
    """Replace each element by a function of it and of its row, 0 or 1."""
    for row in range(2):
        for i in row_indices(acc, row):
            acc[i] = function(acc[i], row)


def exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def finite_maximum(maximum: Float32) -> Float32:
    """Return what to subtract from a row's scores. If all are -∞, their maximum would make NaN."""
    return either(maximum == -math.inf, 0.0, maximum)


def normaliser(total: Float32) -> Float32:
    """Return one over a row's sum of weights, or 0 for a row that has seen nothing."""
    return either(total == 0.0, 0.0, cute.arch.rcp_approx(total))


def log_sum_exp(maximum: Float32, total: Float32, scale: Float32) -> tuple[Float32, Float32]:
    """Return a row's log-sum-exp, and what rounding it to float32 has dropped.

    Beside a large maximum that is all of log(total), without which the weights would not sum to 1.
    """
    logarithm = cute.math.log2(total, fastmath=True) * math.log(2)
    rounded = cute.math.fma(maximum, scale, logarithm)
    dropped = cute.math.fma(maximum, scale, -rounded) + logarithm
    return rounded, either(total == 0.0, 0.0, dropped)


def either(condition: Boolean, yes: Float32 | float, no: Float32 | float) -> Float32:
    return Float32(cutlass.select_(condition, Float32(yes), Float32(no)))


def reduce_row(operation: Callable, acc: cute.Tensor, row: int, *more: Float32) -> Float32:
    """Combine the thread's own elements of its first or second row, and any more values."""
    values = [*more, *(acc[i] for i in row_indices(acc, row))]
    chains = [functools.reduce(operation, values[i::CHAINS]) for i in range(CHAINS)]
    return functools.reduce(operation, chains)
