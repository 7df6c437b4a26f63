"""Launches a planned row kernel."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutegemm import torch_private
from cutegemm.kernels.rows.planner import RowPlan
from cutegemm.runtime.cache import Kernel, as_argument, load_kernel


class RowLauncher:
    """A compiled kernel with its launch arguments. Calls differ in pointers and in eps."""

    def __init__(
        self,
        plan: RowPlan,
        names: Sequence[str],
        kernel: Kernel | None = None,
        allocate: Callable[..., Tensor] | None = None,
    ) -> None:
        """`names` has the kernel's name for each argument and output.

        The emulator brings its own `kernel`, and its own way to `allocate` the workspace.
        """
        spec, geometry = plan.spec, plan.geometry
        self._kernel, self._geometry = kernel or load_kernel(spec), as_argument(geometry)
        self._addresses = operator.itemgetter(*map(names.index, spec.types))
        self._eps = names.index("eps") if "eps" in names else None
        self._copied, self._allocate = [*map(names.index, plan.copied)], allocate
        self._partials = len(spec.sums) * geometry.tiling.clusters * geometry.sizes[-1]

    def __call__(self, arguments: Sequence[Any], values: list[Any], stream: int) -> None:
        # Temporaries come from torch's allocator, which orders their reuse by stream and graph.
        copies = [arguments[i].contiguous() for i in self._copied]
        for i, copy in zip(self._copied, copies, strict=True):
            values[i] = copy.data_ptr()
        partials = 0
        if self._partials:
            allocate = self._allocate or torch_private.allocate_on_gpu
            workspace = allocate((self._partials,), (1,), torch.float32)
            partials = workspace.data_ptr()
        eps = 0.0 if self._eps is None else values[self._eps]
        self._kernel(self._addresses(values), partials, eps, self._geometry, stream)
