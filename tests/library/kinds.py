"""Every kernel that the planner can choose, with problems that reach all of its paths."""

from dataclasses import replace

import pytest

from cutegemm.planning.candidates import LISTS
from cutegemm.planning.plan import Choice
from cutegemm.planning.planner import CLUSTERS


def each_of(kernels):
    names = [f"{config}, {config.split}".replace("×", "x") for config in LISTS[kernels]]
    return pytest.mark.parametrize("config", LISTS[kernels], ids=names)


every_kernel = each_of("either")


def in_every_cluster(config):
    return [replace(config, cluster_m=rows, cluster_n=columns) for rows, columns in CLUSTERS]


def trials(config, clusters=True):
    """(M, N, K) and a choice: ragged edges, one wave and several, one step and many."""
    if config.split == "cluster":
        k = 1721 if config.thread_loads else 1728
        shapes = [((37, 1160, k), 1), ((37, 1160, k), 3), ((8, 200, k), 8), ((8, 24, k - 1712), 2)]
        return [(shape, Choice(config, True, splits)) for shape, splits in shapes]
    shapes = [((8, 24, 16), 1), ((904, 1096, 720), 1), ((3336, 4104, 144), 1)]
    if config.split == "stream":
        shapes += [((264, 200, 8208), 33), ((1096, 4104, 1008), 0), ((3336, 4104, 1008), 2)]
    launches = in_every_cluster(config)[:: 1 if clusters else 3]
    return [(shape, Choice(each, False, splits)) for shape, splits in shapes for each in launches]
