"""A call with all decided but its addresses and scales, so that repeating it costs one launch."""

import torch
import tvm_ffi

from cutegemm.calls.lowering import ZEROS, Lowered, View
from cutegemm.jit.cache import load_kernel
from cutegemm.kernels.activations import Activation
from cutegemm.kernels.arguments import Geometry
from cutegemm.planning.plan import Plan


class Launcher:
    def __init__(
        self, lowered: Lowered, plan: Plan, activation: Activation | None, device: torch.device
    ) -> None:
        problem = lowered.problem.swapped() if plan.swapped else lowered.problem
        self._kernel = load_kernel(plan.spec, activation)
        self._geometry = tvm_ffi.convert(Geometry.of(problem, plan.schedule, plan.policies))
        self._lowered = lowered
        self._replaces_operands = lowered.empty_k or any(lowered.copies)
        self._offsets = lowered.offsets()
        self._swapped = plan.swapped
        self._workspace_bytes = plan.workspace_bytes
        self._device, self._index = device, device.index

    def launch(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        out: torch.Tensor,
        c: torch.Tensor | None,
        bias: torch.Tensor | None,
        alpha: float,
        beta: float,
    ) -> None:
        # torch.cuda's public wrappers of these two calls cost more than the launch itself.
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self.launch(a, b, out, c, bias, alpha, beta)
        stream = torch._C._cuda_getCurrentRawStream(self._index)

        # Temporaries come from torch's allocator, which orders their reuse by stream and graph.
        if self._replaces_operands:
            a, b = replace_operands(self._lowered, a, b)
        workspace = None
        if self._workspace_bytes:
            workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self._device)
        for to_a, to_b, to_out, to_c, to_bias in self._offsets:
            first, second = a.data_ptr() + to_a, b.data_ptr() + to_b
            if self._swapped:
                first, second = second, first
            self._kernel(
                first,
                second,
                out.data_ptr() + to_out,
                0 if c is None else c.data_ptr() + to_c,
                0 if bias is None else bias.data_ptr() + to_bias,
                0 if workspace is None else workspace.data_ptr(),
                alpha,
                beta,
                self._geometry,
                stream,
            )


def replace_operands(
    lowered: Lowered, a: torch.Tensor, b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The tensors that the lowered problem describes."""
    if lowered.empty_k:
        zeros = a.new_zeros(ZEROS)
        return zeros, zeros
    return _padded(a, lowered.copies[0]), _padded(b, lowered.copies[1])


def _padded(tensor: torch.Tensor, copy: View | None) -> torch.Tensor:
    if copy is None:
        return tensor
    source = tensor.as_strided(copy.shape, tensor.stride())
    return tensor.new_empty_strided(copy.shape, copy.strides).copy_(source)
