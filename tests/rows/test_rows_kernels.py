"""Each way to hold a row: planned, compiled with no spill, emulated, and run on the GPU."""

import re

import pytest
import torch

from cutegemm.kernels.rows.planner import MAX_STAGED_BYTES
from cutegemm.kernels.rows.spec import MAX_THREADS
from cutegemm.lab.library import emulate_product, small_gpu
from cutegemm.ops.define import definitions
from cutegemm.runtime.cache import load_kernels
from cutegemm.runtime.compiler import compile_kernels
from cutegemm.runtime.device import H100_SXM, MAX_CLUSTER
from cutegemm.runtime.local import local_device
from tests.rows.cases import (
    BF16,
    FP16,
    FP32,
    NOISE,
    add_norm,
    assert_right,
    norm,
    norm_backward,
    rope,
    softmax,
    softmax_backward,
)


def maker(device):
    return lambda *shape, dtype=BF16: torch.randn(shape, dtype=dtype, device=device)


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


def in_nan(x):
    """The same values, cut from a wider buffer of NaN."""
    wider = x.new_full((len(x) + 2, x.shape[1] + 16), torch.nan)
    return wider[1:-1, 8:-8].copy_(x)


WIDTHS = (1, 8, 17, 128, 197, 768, 4096, 5120, 16384, 16392, 50257, 131072, 1_000_000)
ON_GPU = {
    **{
        f"{make.__name__}, {width}": lambda x, make=make, width=width: make(
            x(min(3001, 3 + 2**21 // width), width)
        )
        for make in (softmax, softmax_backward, add_norm, norm_backward)
        for width in WIDTHS
        if width > 1 or make is not norm_backward  # whose dx is then nothing but cancellation
    },
    **{name: make for name, (make, _) in EMULATED.items() if name != "ragged rows in a cluster"},
    "float32 parameters, backward": lambda x: norm_backward(x(3001, 776), parameters=FP32),
    "many rounds of a cluster": lambda x: norm_backward(x(700, 12288), centred=False),
    "many rounds of long rows": lambda x: norm_backward(x(70, 65544)),
    "float16, with float32 parameters": lambda x: norm(x(70, 1024, dtype=FP16), parameters=FP32),
    "float32 beside bfloat16": lambda x: norm(x(9, 40000), residual=x(9, 40000, dtype=FP32)),
    "bfloat16 beside float32": lambda x: norm(x(9, 40000, dtype=FP32), residual=x(9, 40000)),
    "a mean of 1000": lambda x: norm(x(70, 4096, dtype=FP16) + 1000, parameters=FP32),
    "a mean of 1000, backward": lambda x: norm_backward(x(70, 4096, dtype=FP16) + 1000),
    "logits near -60000": lambda x: softmax(x(70, 1024, dtype=FP32) - 60000),
    "masked logits": lambda x: softmax(x(9, 32768).masked_fill(x(1, 32768) > -2, -torch.inf)),
    "padded rows": lambda x: norm_backward(in_nan(x(70, 1000))),
    "one element into the storage": lambda x: add_norm(x(70 * 768 + 1)[1:].view(70, 768)),
    "every other column": lambda x: softmax(x(5, 40002)[:, ::2]),
    "a transposed matrix": lambda x: add_norm(x(300, 70).T),
    "the first dimension": lambda x: softmax(x(1000, 300), 0),
    "a gradient of stride 0": lambda x: norm_backward(x(70, 768), grad=x().expand(70, 768)),
    "a copy": lambda x: add_norm(x(2, 3, 4, 5, 16).permute(3, 2, 1, 0, 4)),
    "rope, one token": lambda x: rope(x(16, 32, 1, 128), 16, 1, 128),
    "rope, wide heads": lambda x: rope(x(1, 7, 9, 4400), 9, 2208),
    "rope, interleaved": lambda x: rope(x(2, 7, 99, 256), 99, 64, dtype=FP32, interleaved=True),
    "rope, by head": lambda x: rope(x(2, 7, 99, 13), 1, 7, 99, 6, transposed=True),
    "rope, unaligned": lambda x: rope(x(2, 7, 99, 80), 99, 20, interleaved=True, transposed=True),
}


@pytest.fixture(scope="module")
def compiled_together():
    load_kernels({make(maker("cuda")).plan(local_device()).spec for make in ON_GPU.values()})


@pytest.mark.hopper
@pytest.mark.parametrize("name", ON_GPU)
def test_on_the_gpu(name, compiled_together):
    torch.manual_seed(0)
    call = ON_GPU[name](maker("cuda"))
    arguments = tuple(getattr(call, field.name) for field in call.parameters())
    before = {name: x.clone() for name, x in call.tensors()}
    first = [out.clone() for out in definitions[call.name].call(arguments)]
    for spoiled in definitions[call.name].call(arguments):  # the next call gets the same memory
        spoiled.fill_(torch.nan)
    del spoiled
    outs = definitions[call.name].call(arguments)
    # A float32 mean near 1000 is off by up to 2⁻¹⁵, which is that much of a deviation of 1.
    assert_right(call, outs, 2**-15 if "mean of 1000" in name else NOISE)
    assert all(map(torch.equal, outs, first))
    assert all(torch.equal(x, before[name]) for name, x in call.tensors())
