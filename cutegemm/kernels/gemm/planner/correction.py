"""A small network that corrects the cost model's times for its favourite plans.

The model errs by about 5%, which is more than the best plans differ. What it misses depends on the
tile, the cluster, the sizes and the rows' alignment all at once, so no few terms describe it. The
network learns just that error, and is asked only about the kind of product that it was trained on.
"""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cutegemm.kernels.gemm.planner.cost import FITTED, Prediction
from cutegemm.kernels.gemm.planner.traits import Counts, Shape
from cutegemm.kernels.gemm.problem import Problem
from cutegemm.kernels.gemm.signature import Signature
from cutegemm.runtime.device import H100_SXM, Device

FINALISTS = 14  # as many as calibration times, so the network has seen their like
NETWORK_FILE = Path(__file__).with_name("network.json")
ALIKE = {"NVIDIA H200": H100_SXM.name}  # the same chip with other memory, where it was seen to help


class Network(NamedTuple):
    """Two layers of ReLUs, from features to the logarithm of a factor on a plan's time."""

    device: str  # its name
    sms: int  # a green context has fewer
    constants: tuple[float, ...]  # of the model whose error this is
    first: np.ndarray  # (FEATURE, UNIT): the plan's features, then the model's figures
    second: np.ndarray  # (UNIT, UNIT)
    output: np.ndarray  # (UNIT,)

    @staticmethod
    def read(path: Path) -> "Network":
        device, sms, constants, *layers = json.loads(path.read_text()).values()
        return Network(device, sms, tuple(constants), *(np.array(x, np.float32) for x in layers))

    def serves(self, problem: Problem, signature: Signature, device: Device) -> bool:
        named = self.device in (device.name, ALIKE.get(device.name))
        known = named and (device.sms, FITTED) == (self.sms, self.constants)
        return known and is_usual(signature) and is_in_range(problem)

    def factors(self, features: np.ndarray) -> np.ndarray:
        first = np.maximum(features.T @ self.first, 0)
        return np.exp(np.maximum(first @ self.second, 0) @ self.output)


@functools.cache
def stored_network() -> Network:
    return Network.read(NETWORK_FILE)


def is_usual(signature: Signature) -> bool:
    """Whether the network helps this kind of product. Calibration has too few of the others."""
    by_tma = signature.a_aligned and signature.b_aligned
    is_plain = not (signature.gated or signature.groups or signature.splits_floats)
    return by_tma and is_plain and signature.im2col is None


def is_in_range(problem: Problem) -> bool:
    """Whether calibration has shapes around it. Beyond them a network's guess is worthless."""
    m, n, k, batch = problem[:4]
    inside = m <= 2**14 and 256 <= n <= 2**15 and 256 <= k <= 2**14
    return inside and m * n * k <= 2**39 and batch == (1, 1)


def features(shape: Shape, counts: Counts, prediction: Prediction) -> np.ndarray:
    """Describe plans as (FEATURE, PLAN). The first is a constant, which serves as the bias.

    In logarithms, the network can form any ratio of the sizes and the model's figures by itself.
    """
    t = counts.plans
    tile = (t.rows, t.width, t.depth, t.stages)
    cluster = (t.cluster_rows, t.cluster_columns, t.cluster_splits)
    kernel = (t.swapped, t.alone, t.pingpong, t.many_widths, t.can_stream, t.cluster_epilogue)
    launch = (t.stream_splits > 1, *(t.multicast == blocks for blocks in (1, 2, 8)))
    ends = (t.width % columns > 0 for columns in (16, 32, 64))
    ones = np.ones_like(t.rows)
    rows = (ones * straddles for straddles in shape[-3:])
    kind = (t.narrow, t.promotes, t.block_scaled, t.strided, t.activated, t.c_bytes)
    flags = np.array([*kernel, *launch, *ends, *kind, *rows])
    return np.vstack([ones, np.log([*tile, *cluster]), flags, np.log1p(prediction.figures)])
