"""Whether a call may go straight to its kernel, or has to pass through torch's dispatcher."""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter


def goes_straight(*tensors: Any) -> bool:
    """True unless something has to see the call: a tracer, autocast, autograd or a subclass.

    Every eager call pays for this, so it asks torch's bindings and not their Python wrappers.
    An argument that is no tensor goes straight too, to the checks that explain it best.
    """
    if not (
        is_dynamo_compiling()
        or _is_any_autocast_enabled()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ):
        recording = is_grad_enabled()
        for tensor in tensors:
            if tensor is not None:
                kind = type(tensor)
                if (kind is not Tensor and kind is not Parameter) or (
                    recording and tensor.requires_grad
                ):
                    break
        else:
            return True
    for tensor in tensors:
        if tensor is not None and not isinstance(tensor, Tensor):
            return True
    return False
