"""Compiles every kernel that a graph's sizes can need, while Inductor compiles the rest."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor
from torch.fx import Graph, map_arg

from cutegemm.backend.entries import name_of
from cutegemm.backend.nodes import value
from cutegemm.gpu import missing_gpu
from cutegemm.ops.define import definitions
from cutegemm.ops.sketch import Sketch, list_kernels
from cutegemm.runtime.cache import fetch_kernels
from cutegemm.runtime.device import Device
from cutegemm.runtime.local import local_device


def sketch_calls(graph: Graph) -> set[Sketch]:
    """Sketch the calls that the pass has made, and those that the model makes itself."""
    found = set()
    for node in graph.nodes:
        if str(node.target).startswith("cutegemm."):
            name, arguments = name_of(node), map_arg(node.args, value)
            call = definitions[name].declaration(*arguments, saves=name.endswith("_keeping"))
            found.add(Sketch.of(call))
    return found


def first_hopper(inputs: Sequence[Any]) -> Device | None:
    gpus = (x.device.index for x in inputs if isinstance(x, Tensor) and x.is_cuda)
    return next((local_device(index) for index in gpus if not missing_gpu(index=index)), None)


class Ahead:
    """With no device, it compiles nothing."""

    def __init__(self, device: Device | None) -> None:
        self._device = device
        self._started: list[Future] = []

    def start(self, calls: set[Sketch]) -> None:
        if self._device and calls:
            thread = ThreadPoolExecutor(1)
            self._started.append(thread.submit(fetch_kernels, list_kernels(calls, self._device)))
            thread.shutdown(wait=False)

    def wait(self) -> None:
        for fetched in self._started:
            fetched.result()
