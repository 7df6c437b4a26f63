"""The convolution's kernels against exact results: in the emulator, and on the GPU."""

import ctypes
import itertools

import pytest
import torch

from cutegemm.bench.choices import runner
from cutegemm.emulator.tensor_map import TensorMap, Walk
from cutegemm.kernels.gemm.planner.ranking import rank
from cutegemm.lab.library import emulate_product, small_gpu
from cutegemm.ops.conv import CONV
from cutegemm.ops.conv_gradients import WEIGHT_GRADIENT
from cutegemm.runtime.cache import fetch_kernels
from cutegemm.runtime.compiler import compile_kernels
from cutegemm.runtime.local import local_device
from tests.conv.convolutions import LAYERS, Layer

PASSES = ("forward", "weight_gradient")
SAMPLED = {
    ("dilated", "forward"),
    ("strided", "weight_gradient"),
    *(("first layer", which) for which in PASSES),
}


@pytest.mark.parametrize(
    ("name", "which"),
    [
        pytest.param(*case, marks=() if case in SAMPLED else pytest.mark.sweep)
        for case in itertools.product(LAYERS, PASSES)
    ],
)
def test_in_the_emulator(name, which):
    layer, gpu = LAYERS[name], small_gpu(4)
    call, exact = layer.forward(normed=True) if which == "forward" else layer.weight_gradient()
    call.validate()
    (found,), _ = emulate_product(call, call.plan(gpu), *compile_kernels(call.kernels(gpu)))
    assert torch.equal(found, exact.to(found.dtype))


@pytest.mark.hopper
@pytest.mark.parametrize("name", LAYERS)
def test_awkward_layers(name):
    for definition, (call, exact) in (
        (CONV, LAYERS[name].forward("cuda")),
        (WEIGHT_GRADIENT, LAYERS[name].weight_gradient("cuda")),
    ):
        definition.call(call.arguments())[0].fill_(torch.nan)  # the next call gets the same memory
        assert torch.equal(definition.call(call.arguments())[0], exact.half())


@pytest.mark.hopper
@pytest.mark.parametrize("which", PASSES)
def test_every_plan(which):
    layer, device = Layer((5, 136, 19, 17), 200, (3, 3), 2, 2), local_device()
    call, exact = (
        layer.forward("cuda", normed=True) if which == "forward" else layer.weight_gradient("cuda")
    )
    choices = [each.choice for each in rank(call.plan(device).problem, device)]
    fetch_kernels({call.plan(device, choice).spec.kernel for choice in choices})
    for choice in choices:
        run = runner(call, choice)
        run(call)[0].fill_(torch.nan)
        assert torch.equal(run(call)[0], exact.half()), choice


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["3×3", "first layer", "long stride"])
def test_an_infinity_reaches_only_its_own_windows(name):
    call, _ = LAYERS[name].forward("cuda")
    call.x[0, 0, -3, -3] = call.x[0, 1, 1, 1] = torch.inf
    call.weight[call.weight == 0], call.activation = 1, None
    on_cpu = (x.cpu() if torch.is_tensor(x) else x for x in call.arguments())
    found, expected = CONV.call(call.arguments())[0], CONV.call(tuple(on_cpu))[0]
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.hopper
def test_the_driver_lays_out_an_im2col_map_as_we_do():
    """The emulator reads our descriptors by this layout, so its tests pin them to the driver's."""
    from cuda.bindings import driver

    image, walk = torch.empty(2**20, device="cuda"), Walk((-3, 5), (-128, 127), (8, 3))
    expected = TensorMap(
        image.data_ptr(), 2, (72, 200, 9, 2), (144, 28800, 259200), (64, 200), 128, walk
    )
    status, made = driver.cuTensorMapEncodeIm2col(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        4,
        image.data_ptr(),
        *([*map(driver.cuuint64_t, x)] for x in (expected.extents, expected.strides)),
        *map(list, walk[:2]),
        *expected.box,
        [*map(driver.cuuint32_t, (1, *walk.steps, 1))],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    assert status == driver.CUresult.CUDA_SUCCESS
    assert TensorMap.unpack(ctypes.string_at(made.getPtr(), 128)) == expected
