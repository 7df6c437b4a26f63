"""A block takes one token: it joins the partial log-sum-exps that the product's epilogue has left.

For the loss that is all, and the logits are not read. For training it then replaces them, in one
pass, by their gradient.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from cutegemm.kernels.loss.spec import GRADIENT_SCALE, Addresses, Geometry, LossSpec
from cutegemm.kernels.parts.hardware import WARP, ceil_div
from cutegemm.kernels.parts.memory import DTYPES, at, prefetch_bulk
from cutegemm.kernels.parts.softmax import LOG2_E, either, exp2, finite_maximum

THREADS = 256
VECTOR = 8  # logits in 16 bytes
IN_FLIGHT = 4  # vectors of a thread
PREFETCHED = 16384  # logits


class Call(NamedTuple):
    at: Addresses
    smoothing: Float32
    softcap: Float32
    geometry: Geometry


class Token(NamedTuple):
    index: Int64
    target: Int32
    maximum: Float32  # of its logits
    log_total: Float32  # of their exponentials, relative to that
    scale: Float32  # of its gradient: 0 if it is ignored, and NaN if its target is no class


def host_function(spec: LossSpec) -> tuple[Callable, tuple]:
    @cute.jit
    def launch(
        addresses: Addresses, smoothing: Float32, cap: Float32, geometry: Geometry, stream: CUstream
    ) -> None:
        loss_kernel.set_name_prefix("cutegemm_rows_loss")
        loss_kernel(spec, Call(addresses, smoothing, cap, geometry)).launch(
            grid=(Int32(geometry.tokens), 1, 1),
            block=(THREADS, 1, 1),
            min_blocks_per_mp=4,
            preferred_smem_carveout=0,
            stream=stream,
            use_pdl=True,
        )

    addresses, geometry = (x._make(Int64(0) for _ in x._fields) for x in (Addresses, Geometry))
    return launch, (addresses, Float32(0), Float32(0), geometry)


@cute.kernel
def loss_kernel(spec: cutlass.Constexpr[LossSpec], call: Call) -> None:
    geometry, index = call.geometry, Int64(cute.arch.block_idx()[0])
    cute.arch.griddepcontrol_wait()  # the product may still be writing the logits
    cute.arch.griddepcontrol_launch_dependents()
    wanted = at(call.at.target, Int64, index * geometry.target_stride)[0]
    counts, exists = wanted != geometry.ignore_index, (wanted >= 0) & (wanted < geometry.vocabulary)
    target = Int32(cutlass.select_(exists, Int32(wanted), Int32(0)))
    _prefetch(spec, call, index)
    logit = _target_logit(spec, call, index, target)
    scale = either(counts, either(exists, GRADIENT_SCALE, math.nan), 0.0)
    maximum, log_total = _join_partials(spec, call, index)
    token = Token(index, target, maximum, log_total, scale)

    loss = (token.maximum - logit) + token.log_total
    if (geometry.differentiates != 0) | (call.smoothing > 0.0):
        # The reduction's barrier also puts the target's own store, below, after the pass's.
        mean = _over_block(_pass(spec, call, token), operator.add) / Float32(geometry.vocabulary)
        if call.smoothing > 0.0:
            loss += call.smoothing * (logit - mean)
    if cute.arch.thread_idx()[0] == 0:
        at(call.at.losses, Float32, index)[0] = either(counts, either(exists, loss, math.nan), 0.0)
        if geometry.differentiates != 0:
            _store_target_gradient(spec, call, token, logit)


@cute.jit
def _prefetch(spec: cutlass.Constexpr, call: Call, index: Int64) -> None:
    """Keep memory busy with the start of the row while the block works out its log-sum-exp."""
    if (cute.arch.thread_idx()[0] == 0) & (call.geometry.differentiates != 0):
        size = 2 * cutlass.min(Int32(call.geometry.pitch), PREFETCHED)
        prefetch_bulk(_logits(spec, call, index, 0).iterator.toint(), size)


def _store_target_gradient(spec: LossSpec, call: Call, token: Token, logit: Float32) -> None:
    gradient = _gradient(spec, call, token, logit, 1.0 - call.smoothing)
    _logits(spec, call, token.index, token.target)[0] = gradient.to(DTYPES[spec.dtype])


def _logits(spec: LossSpec, call: Call, index: Int64, column: Int32, count: int = 1) -> cute.Tensor:
    return at(call.at.logits, DTYPES[spec.dtype], index * call.geometry.pitch + column, count)


def _partial(call: Call, index: Int64, part: Int32, which: int = 0) -> Float32:
    return at(call.at.partials, Float32, Int64(2 * part + which) * call.geometry.tokens + index)[0]


@cute.jit
def _target_logit(spec: cutlass.Constexpr, call: Call, index: Int64, target: Int32) -> Float32:
    """Compute it again, since the stored one is rounded.

    But the largest of a part is known exactly. Using that keeps a small loss from falling below 0.
    """
    geometry, dtype, row = call.geometry, DTYPES[spec.dtype], Int64(target)
    stored, total = Float32(_logits(spec, call, index, target)[0]), Float32(0.0)
    for k in cutlass.range(cute.arch.thread_idx()[0], Int32(geometry.width), THREADS, unroll=4):
        x = at(call.at.x, dtype, index * geometry.x_row + k * geometry.x_column)[0]
        w = at(call.at.weight, dtype, row * geometry.weight_row + k * geometry.weight_column)[0]
        total += Float32(x) * Float32(w)
    total = _over_block(total, operator.add)  # its barrier keeps `stored` from being overwritten
    if cutlass.const_expr(spec.bias_dtype):
        total += Float32(at(call.at.bias, DTYPES[spec.bias_dtype], row * geometry.bias_stride)[0])
    if cutlass.const_expr(spec.capped):
        total = call.softcap * cute.math.tanh(total / call.softcap, fastmath=True)
    return either(stored == 0.0, _partial(call, index, target // spec.part_columns), total)


@cute.jit
def _join_partials(spec: cutlass.Constexpr, call: Call, index: Int64) -> tuple[Float32, Float32]:
    parts = ceil_div(Int32(call.geometry.vocabulary), spec.part_columns)
    maximum, total = Float32(-math.inf), Float32(0.0)
    for part in cutlass.range(cute.arch.thread_idx()[0], parts, THREADS, unroll=4):
        own, before = _partial(call, index, part), maximum
        maximum = cute.arch.fmax(maximum, own)
        total = total * _shrink(before, maximum) + _partial(call, index, part, 1) * _shrink(
            own, maximum
        )
    whole = _over_block(maximum, cute.arch.fmax)
    return whole, cute.math.log(_over_block(total * _shrink(maximum, whole), operator.add))


def _shrink(old: Float32, new: Float32) -> Float32:
    """Return the factor that takes a sum of exponentials from one maximum to another."""
    return exp2((old - finite_maximum(new)) * LOG2_E)


@cute.jit
def _pass(spec: cutlass.Constexpr, call: Call, token: Token) -> Float32:
    """Return the sum of this thread's logits, and replace them if the call differentiates."""
    vocabulary, total = Int32(call.geometry.vocabulary), Float32(0.0)
    last, step = (vocabulary - 1) // VECTOR * VECTOR, THREADS * VECTOR
    held = cute.make_rmem_tensor((VECTOR, IN_FLIGHT), DTYPES[spec.dtype])
    maxima = cute.make_rmem_tensor(IN_FLIGHT, Float32)
    start = cute.arch.thread_idx()[0] * VECTOR
    for first in cutlass.range(start, vocabulary, IN_FLIGHT * step, unroll=1):
        for i in cutlass.range_constexpr(IN_FLIGHT):
            column = first + i * step
            if column <= last:
                cute.autovec_copy(_logits(spec, call, token.index, column, VECTOR), held[None, i])
                maxima[i] = _partial(call, token.index, column // spec.part_columns)
        for i in cutlass.range_constexpr(IN_FLIGHT):
            column = first + i * step
            if column <= last:
                total += _replace(spec, call, token, held[None, i], maxima[i], vocabulary - column)
                if call.geometry.differentiates != 0:
                    cute.autovec_copy(
                        held[None, i], _logits(spec, call, token.index, column, VECTOR)
                    )
    return total


def _replace(
    spec: LossSpec, call: Call, token: Token, vector: cute.Tensor, maximum: Float32, room: Int32
) -> Float32:
    """Turn a vector into gradients. Return the sum of its first `room` logits."""
    logits = [Float32(vector[j]) + maximum for j in range(VECTOR)]
    gradients = cute.make_rmem_tensor(VECTOR, Float32)
    for j, logit in enumerate(logits):
        gradients[j] = _gradient(spec, call, token, logit, 0.0)
    vector.store(gradients.load().to(vector.element_type))
    return functools.reduce(operator.add, (either(j < room, x, 0.0) for j, x in enumerate(logits)))


def _gradient(spec: LossSpec, call: Call, token: Token, logit: Float32, hot: Float32) -> Float32:
    """`hot` is the share of the target that is this logit's alone."""
    probability = exp2(((logit - token.maximum) - token.log_total) * LOG2_E)
    gradient = probability - hot - call.smoothing / Float32(call.geometry.vocabulary)
    if spec.capped:
        tanh = logit * cute.arch.rcp_approx(call.softcap)
        gradient *= 1.0 - tanh * tanh
    return gradient * token.scale


@cute.jit
def _over_block(value: Float32, operation: cutlass.Constexpr) -> Float32:
    """Combine all the threads' values, in a fixed order. Each gets the result."""
    shared = SmemAllocator().allocate_tensor(Float32, cute.make_layout(THREADS // WARP))
    for distance in cutlass.range_constexpr(5):
        value = operation(value, cute.arch.shuffle_sync_bfly(value, 1 << distance))
    if cute.arch.lane_idx() == 0:
        shared[cute.arch.thread_idx()[0] // WARP] = value
    cute.arch.sync_threads()  # no warp reads another's value before it is written
    return functools.reduce(operation, [shared[i] for i in range(THREADS // WARP)])
