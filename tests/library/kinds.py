"""Every kernel that the planner can choose, with problems that reach all of its paths."""

import pytest

from cutegemm.planning.candidates import EVERY_KERNEL
from cutegemm.planning.plan import Choice


def name(config):
    return f"{config}, {config.split}".replace("×", "x")


every_kernel = pytest.mark.parametrize("config", EVERY_KERNEL, ids=name)


def trials(config):
    """(M, N, K) and a choice: ragged edges, one wave and several, one step and many."""
    if config.split == "cluster":
        k = 1721 if config.thread_loads else 1720
        shapes = [((37, 1160, k), 1), ((37, 1160, k), 3), ((8, 200, k), 8), ((8, 24, k - 1712), 2)]
        return [(shape, Choice(config, True, splits)) for shape, splits in shapes]
    shapes = [((8, 24, 8), 1), ((904, 1096, 712), 1), ((3336, 4104, 136), 1)]
    if config.split == "stream":
        shapes += [((264, 200, 8200), 33), ((1096, 4104, 1000), 0), ((3336, 4104, 1000), 2)]
    return [(shape, Choice(config, False, splits)) for shape, splits in shapes]
