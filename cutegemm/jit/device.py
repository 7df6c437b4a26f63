"""Ask the driver about a GPU."""

import functools
from typing import Any

import torch
from cuda.bindings import driver

from cutegemm.gpu import missing_gpu
from cutegemm.planning.device import H100_SXM, Device

MAX_CLUSTER = 8

# The driver counts the clusters that fit only for a given kernel, so here is one.
_EMPTY_KERNEL = b".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\0"


def local_device() -> Device:
    """The current GPU if it is a Hopper, else an H100 SXM."""
    return H100_SXM if missing_gpu() else describe_device(torch.cuda.current_device())


@functools.cache
def describe_device(index: int) -> Device:
    handle = _result(driver.cuDeviceGet(index))

    def attribute(name: str) -> int:
        which = driver.CUdevice_attribute[f"CU_DEVICE_ATTRIBUTE_{name}"]
        return int(_result(driver.cuDeviceGetAttribute(which, handle)))

    # Two transfers a clock, and the clocks are in kHz.
    bandwidth = 2e3 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
    return Device(
        name=torch.cuda.get_device_name(index),
        sms=attribute("MULTIPROCESSOR_COUNT"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        clock_hz=1e3 * attribute("CLOCK_RATE"),
        memory_bytes_per_second=bandwidth,
        clusters=_count_clusters(handle, attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")),
    )


def _count_clusters(handle: Any, shared_bytes: int) -> tuple[int, ...]:
    """A block that takes all the shared memory has an SM to itself."""
    _result(driver.cuCtxPushCurrent(_result(driver.cuDevicePrimaryCtxRetain(handle))))
    try:
        module = _result(driver.cuModuleLoadData(_EMPTY_KERNEL))
        kernel = _result(driver.cuModuleGetFunction(module, b"empty"))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _result(driver.cuFuncSetAttribute(kernel, limit, shared_bytes))
        return tuple(
            _result(driver.cuOccupancyMaxActiveClusters(kernel, _launch(size, shared_bytes)))
            for size in range(1, MAX_CLUSTER + 1)
        )
    finally:
        driver.cuCtxPopCurrent()


def _launch(cluster: int, shared_bytes: int) -> driver.CUlaunchConfig:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = attribute.value.clusterDim
    size.x, size.y, size.z = cluster, 1, 1
    launch = driver.CUlaunchConfig()
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = cluster, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = 128, 1, 1
    launch.sharedMemBytes = shared_bytes
    launch.attrs, launch.numAttrs = [attribute], 1
    return launch


def _result(returned: tuple) -> Any:
    status, *values = returned
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"The CUDA driver could not describe the GPU: {status.name}")
    return values[0] if values else None
