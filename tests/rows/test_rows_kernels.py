"""Each way to hold a row: planned, compiled with no spill, and emulated."""

import re

import pytest
import torch

from cutegemm.kernels.rows.planner import MAX_STAGED_BYTES
from cutegemm.kernels.rows.spec import MAX_THREADS
from cutegemm.lab.library import emulate_product, small_gpu
from cutegemm.runtime.compiler import compile_kernels
from cutegemm.runtime.device import H100_SXM, MAX_CLUSTER
from tests.rows.cases import (
    FP32,
    add_norm,
    assert_right,
    maker,
    norm,
    norm_backward,
    rope,
    softmax,
    softmax_backward,
)

# Each is a function of one that makes random tensors, and has words that its plan must have.
EMULATED = {
    "ragged rows in a cluster": (lambda x: softmax(x(2, 20001)), "blocks.*in shared memory"),
    "columns": (lambda x: softmax_backward(x(2, 37, 9, dtype=FP32), 1), "read again"),
    "a norm of heads": (lambda x: add_norm(x(3, 2, 5, 72)[:, 1], centred=True), "× 8"),
    "a norm's gradient": (lambda x: norm_backward(x(19, 776)), "× 8"),
    "rope": (lambda x: rope(x(2, 3, 2, 5, 72)[:, :, 1].transpose(1, 2), 2, 3, 32), "× 8"),
}


@pytest.fixture(scope="module")
def emulated():
    torch.manual_seed(0)
    calls = {name: make(maker("cpu")) for name, (make, _) in EMULATED.items()}
    plans = [call.plan(small_gpu(2)) for call in calls.values()]
    binaries = compile_kernels([plan.spec for plan in plans])
    return dict(zip(calls, zip(calls.values(), plans, binaries, strict=True), strict=True))


@pytest.mark.parametrize("name", EMULATED)
def test_in_the_emulator(name, emulated):
    call, plan, binaries = emulated[name]
    assert re.search(EMULATED[name][1], str(plan))
    assert not any(kernel.spills for kernel in binaries.machine_code())
    assert_right(call, emulate_product(call, plan, binaries)[0])


@pytest.mark.parametrize("make", [softmax, add_norm, norm_backward])
def test_every_width_is_covered_by_one_of_a_few_kernels(make):
    specs = set()
    for width in sorted({int(1.07**i) * step for i in range(200) for step in (1, 8)}):
        spec, geometry, _ = make(maker("meta")(3, width)).plan(H100_SXM)
        lanes, levels, _, cluster, parts = geometry.tiling
        assert lanes * cluster * parts * spec.chunks * spec.vector >= width
        assert lanes * levels <= MAX_THREADS and lanes * levels % 32 == 0 and cluster <= MAX_CLUSTER
        assert not spec.staged or lanes * parts * spec.part_bytes <= MAX_STAGED_BYTES
        assert cluster == 1 or lanes > 32  # the block's barrier also guards the cluster's slots
        specs.add(spec)
    assert len(specs) <= 16


def test_only_rows_that_three_strides_cannot_number_are_copied():
    x = maker("meta")(2, 3, 4, 5, 16)
    assert norm(x[0].transpose(1, 2)).plan(H100_SXM).copied == ()
    assert norm(x.permute(3, 2, 1, 0, 4)).plan(H100_SXM).copied == ("x",)
