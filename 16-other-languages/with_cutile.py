"""Export this note's cuTile kernels as cubins, and launch those through the CUDA driver."""

import ctypes
import importlib.metadata
import platform
import re
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver
from tile_kernel import Call, TileKernel, lacks_gpu

from cutegemm import lab
from cutegemm.lab.kernel import sm_count
from cutegemm.lab.note import AnySpec, LabError
from cutegemm.lab.operands import Launch
from cutegemm.lab.options import parse_options
from cutegemm.lab.store import cached

KERNELS = Path(__file__).with_name("cutile_kernels.py")
PACKAGES = ("cuda-tile", "nvidia-cuda-tileiras")  # the language, and its compiler
VECTOR = 8  # elements in 16 bytes


class CuTile(TileKernel):
    """The kernel of `source` that `plan` names. cuTile is imported only to compile it."""

    language = "cuTile"

    def binary(self, spec: AnySpec) -> Path:
        try:
            versions = list(map(importlib.metadata.version, PACKAGES))
        except importlib.metadata.PackageNotFoundError as error:
            raise LabError(
                f'cuTile needs {error.name}, and Python 3.11 or later: pip install -e ".[notes]"'
            ) from error
        call = self.call_without_data(spec)
        types = [(x.dtype, x.ndim) if torch.is_tensor(x) else x for x in call.arguments]
        inputs = [versions, platform.machine(), call.kernel, types, call.options]
        inputs += [path.read_bytes() for path in (self.source, Path(__file__))]
        folder = cached(f"cutile_{call.kernel}", inputs, lambda to: export(self.source, call, to))
        return folder / "kernel.cubin"

    def ptx(self, spec: AnySpec) -> str:
        """A cubin with line information holds its PTX, with a zero byte after each line."""
        cubin = self.binary(spec).read_bytes()
        text = cubin[cubin.index(b"\0.version ") : cubin.rindex(b"\0ret;\0")].decode()
        return "\n".join([*filter(None, text.split("\0")), "ret;", "}"])

    def load(self, spec: AnySpec) -> Launch:
        torch.cuda.synchronize()  # starts the driver, and makes torch's context current
        image, count = self.binary(spec).read_bytes(), sm_count()
        library = _result(driver.cuLibraryLoadData(image, [], [], 0, [], [], 0))
        name = self.call_without_data(spec).kernel
        kernel = int(_result(driver.cuLibraryGetKernel(library, name.encode())))

        def launch(x: Any) -> None:
            call, stream = self.plan(spec, x, count), torch.cuda.current_stream().cuda_stream
            # A block of one thread and no shared memory: the driver finds the rest in the cubin.
            shape = (call.blocks, 1, 1, 1, 1, 1, 0)
            _result(driver.cuLaunchKernel(kernel, *shape, stream, flatten(call.arguments), 0))

        return launch

    def decisions(self, spec: AnySpec) -> dict[str, float | str]:
        """What the PTX shows of the block and its roles."""
        ptx = self.ptx(spec)
        patterns = {
            "threads": r"\.reqntid (\d+)",
            "registers after setmaxnreg": r"setmaxnreg\S+\s+(\d+)",
            "wgmma groups left in flight": r"wgmma\.wait_group\S+\s+(\d+)",
        }
        found = {label: sorted(set(re.findall(x, ptx)), key=int) for label, x in patterns.items()}
        return {
            **{label: " or ".join(numbers) for label, numbers in found.items() if numbers},
            "mbarriers": ptx.count("mbarrier.init"),
            "tensor maps": ptx.count(".hidden"),
        }


def export(source: Path, call: Call, folder: Path) -> None:
    """Compile for row-major tensors of any shape, whose rows start and end on 16 bytes."""
    import cuda.tile as ct
    from cuda.tile import compilation

    def array(tensor: torch.Tensor) -> Any:
        outer = tensor.ndim - 1
        return compilation.ArrayConstraint(
            getattr(ct, str(tensor.dtype).removeprefix("torch.")),
            tensor.ndim,
            index_dtype=ct.int32,
            stride_lower_bound_incl=0,
            alias_groups=(),
            may_alias_internally=False,
            stride_constant=[None] * outer + [1],
            stride_divisible_by=[VECTOR] * outer + [1],
            shape_divisible_by=[1] * outer + [VECTOR],
            base_addr_divisible_by=16,
        )

    kernel = runpy.run_path(str(source))[call.kernel].replace_hints(**call.options)
    parameters = [array(x) if torch.is_tensor(x) else x for x in call.arguments]
    convention = compilation.CallingConvention.cutile_python_v3()
    signature = compilation.KernelSignature(parameters, convention, call.kernel)
    try:
        compilation.export_kernel(
            kernel, [signature], folder / "kernel.cubin", gpu_code="sm_90", output_format="cubin"
        )
    except ct.TileError as error:
        raise LabError(f"cuTile cannot compile {call.kernel}: {error}") from error


def flatten(arguments: Sequence[Any]) -> tuple[tuple[int, ...], tuple[type, ...]]:
    """A launch's values and their types. An array is its address, its extents and its strides.

    The other arguments are constants, which are compiled in.
    """
    values: list[int] = []
    types: list[type] = []
    for tensor in filter(torch.is_tensor, arguments):
        values += [tensor.data_ptr(), *tensor.shape, *tensor.stride()]
        types += [ctypes.c_void_p, *[ctypes.c_int32] * (2 * tensor.ndim)]
    return tuple(values), tuple(types)


def _result(returned: tuple[Any, ...]) -> Any:
    if returned[0] != driver.CUresult.CUDA_SUCCESS:
        raise LabError(f"the driver answered {returned[0].name}. cuTile needs version 580 or later")
    return returned[-1]


def main(kernel: CuTile) -> None:
    """As `lab.main`, but with no GPU the kernel is only compiled: cuTile has no interpreter."""
    options = parse_options(kernel.note, None)
    if options.emulate:
        sys.exit("error: cuTile's kernels run only on a GPU: leave out --emulate")
    if options.arch and not options.listing:
        kernel.explain(options.specs, "--arch only compiles")
    elif no_gpu := lacks_gpu(options):
        kernel.explain(options.specs, no_gpu)
    else:
        lab.main(kernel)
