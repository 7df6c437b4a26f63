"""Ways to run a model without cutegemm. docs/deploy.md is their manual.

library.py, provider.py, aoti.py and relax.py each link a table of recorded launches: see table.py.
Importing the package loads none of them. It only lets `torch.onnx.export` write standard ONNX.

That exporter captures a model with `torch.export`, which keeps our ops, and then traces that graph
again to make it functional and to decompose it. In this second trace each of our ops is replaced by
its form in torch's own operations, which the exporter knows how to translate. So nothing here
imports onnx, and an eager call never comes this way.
"""

import torch

from cutegemm.export.tracing import trace
from cutegemm.ops.define import definitions
from cutegemm.torch_private import FunctionalTensorMode

_library = torch.library.Library("cutegemm", "FRAGMENT")


def register_onnx_forms() -> None:
    """Give every op that has been defined its form, or its refusal."""
    for name in definitions:
        op = getattr(torch.ops.cutegemm, name).default
        torch.library.register_torch_dispatch(op, FunctionalTensorMode, trace, lib=_library)
