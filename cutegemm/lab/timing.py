"""A note's kernels timed beside their peer, by the benchmark's method."""

from collections.abc import Mapping
from functools import partial

import torch

from cutegemm.bench.timer import Call, Timing, time_on_device
from cutegemm.lab.case import BaseCase, Tensors
from cutegemm.lab.gemm_peers import GROUPED_PEER, grouped_peer
from cutegemm.lab.operands import Launch

__all__ = ["FLOOR", "GROUPED_PEER", "grouped_peer", "time_beside_cublas", "time_beside_peer"]

FLOOR = "a copy"  # the name under which the time of a case's `floor_bytes` is filed


def time_beside_peer(
    launches: Mapping[str, Launch], case: BaseCase, x: Tensors, rounds: int = 15
) -> tuple[dict[str, Timing], str]:
    """The time of each launch and of the case's peer, and the name under which that is filed."""
    walk = x.cold_walk()
    contenders: dict[str, list[Call]] = {
        name: [partial(launch, y) for y in walk] for name, launch in launches.items()
    }
    peer = case.peer(walk)
    contenders[peer.name] = peer.calls
    if case.floor_bytes:
        device = next(tensor.device for tensor in vars(x).values() if tensor is not None)
        contenders[FLOOR] = [_copy(case.floor_bytes, device) for _ in walk]
    return time_on_device(contenders, rounds), peer.name


def _copy(traffic: int, device: torch.device) -> Call:
    """A copy that reads half of so many bytes, and writes the other half."""
    source = torch.randn(traffic // 8, device=device)
    # In a graph, copy_() goes to the copy engines, which are slower than a kernel.
    return partial(torch.neg, source, out=torch.empty_like(source))


time_beside_cublas = time_beside_peer  # a GEMM's peer is cuBLAS
