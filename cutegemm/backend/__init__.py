"""`torch.compile(model, backend="cutegemm")`. docs/pytorch.md is its manual.

`compiler` hands Dynamo's graph to Inductor with steps added. `attention`, `loss` and `layer_norms`
replace torch's, `fusion` replaces each matrix product, with what follows it, by one call of the
library, and `quantization` takes those calls to eight bits. All write to a `report`. Importing this
package imports neither Dynamo nor Inductor.
"""

from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

from torch.fx import GraphModule

from cutegemm import torch_private
from cutegemm.backend import report
from cutegemm.backend.report import compile_report
from cutegemm.backend.weights import forget_weights
from cutegemm.ops import joined_linear  # noqa: F401  (registers the op, which no public call makes)

__all__ = ["compile_report", "register_backend"]


class Backend:
    """What Dynamo calls with each graph that it captures."""

    __name__ = "cutegemm"

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        from cutegemm.backend.compiler import compile_graph

        # Dynamo forgets a backend at each reset, though a model compiled before may still be used.
        torch_private.cached_backends[id(self)] = self
        return compile_graph(module, inputs, mode, options)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        report.graphs.clear()
        forget_weights()
        torch_private.reset_cudagraph_trees()


instance = Backend()


def register_backend() -> None:
    """Tell Dynamo the name in a checkout that is not installed, and so has no entry point."""
    if not metadata.entry_points(group="torch_dynamo_backends", value=f"{__name__}:instance"):
        torch_private.register_backend(instance, instance.__name__)
