"""How wide each plan's tiles are for a shape."""

from collections.abc import Sequence

import numpy as np

from cutegemm.planning.traits import Shape, Traits


class Widths:
    """The narrowest tiles that take no more waves than the widest would.

    That spends the last wave's idle SMs on making every tile shorter. Stream-K has its own use
    for them, so its tiles only shed their padding.
    """

    def __init__(self, plans: Traits, widths: Sequence[range]) -> None:
        counts = [len(each) for each in widths]
        self.plan = np.repeat(np.arange(len(counts)), counts)  # of each plan at each of its widths
        self.width = np.concatenate(widths)
        self.traits = Traits(*np.array(plans)[:, self.plan])._replace(width=1.0 * self.width)

        step = np.array([each.step if len(each) > 1 else each.start for each in widths])
        self._fewest = np.array([each.start for each in widths]) / step
        self._offset = np.cumsum(counts) - counts - self._fewest
        self._sides = np.array([plans.swapped, 1 - plans.swapped, 1 - plans.swapped], dtype=int)
        self._units = np.array(
            [
                plans.rows * plans.cluster_rows,
                plans.width * plans.cluster_columns,
                step * plans.cluster_columns,
            ]
        )
        self._resident = plans.resident
        self._fillable = plans.resident * (plans.stream_splits == 1)

    def choose(self, shape: Shape) -> np.ndarray:
        """For each plan, an index into `traits`."""
        down, across, steps = np.ceil(np.array(shape[:2]).take(self._sides) / self._units)
        if shape.batch != 1:
            down *= shape.batch
        waves = np.ceil(down * across / self._resident)
        across = np.maximum(np.floor(waves * self._fillable / down), across)
        return (np.maximum(np.ceil(steps / across), self._fewest) + self._offset).astype(np.intp)
