"""Whether this machine has a GPU that can run a kernel, and why not."""

import os

import torch

HOPPER = (9, 0)
AMPERE = (8, 0)


def gpu_required() -> bool:
    """Whether CUTEGEMM_REQUIRE_GPU=1 makes a missing GPU an error in scripts and tests."""
    return os.environ.get("CUTEGEMM_REQUIRE_GPU") == "1"


def missing_gpu(*, hopper: bool = True, index: int | None = None) -> str | None:
    """Why GPU `index` (the current one by default) cannot run a kernel, or None if it can.

    `hopper=False` asks about kernels that run on any GPU from Ampere on.
    """
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no CUDA GPU"
    capability = torch.cuda.get_device_capability(index)
    if capability == HOPPER or (not hopper and capability >= AMPERE):
        return None
    wanted = "a Hopper GPU (9.0: H100, H200, GH200, H20)" if hopper else "Ampere (8.0) or newer"
    return (
        f"{torch.cuda.get_device_name(index)} has compute capability "
        f"{capability[0]}.{capability[1]}, and the kernel needs {wanted}"
    )
