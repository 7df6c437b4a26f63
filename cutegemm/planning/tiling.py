"""How each of many plans cuts a shape up: how wide its tiles are, and how many."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cutegemm.planning.traits import Shape, Traits


class Counts(NamedTuple):
    """An array of each, for many plans. A tile here is a whole cluster's."""

    variant: np.ndarray  # the plan at its chosen width, as an index into `Tiling.variants`
    down: np.ndarray  # tiles, in one matrix
    across: np.ndarray
    tiles: np.ndarray  # in all of them
    waves: np.ndarray
    steps: np.ndarray  # a block's, for a whole tile


class Tiling:
    """A plan takes its narrowest tiles that need no more waves than its widest would.

    That spends the last wave's idle SMs on making every tile shorter. Stream-K has its own use
    for them, so its tiles only shed their padding.
    """

    def __init__(self, plans: Traits, widths: Sequence[range]) -> None:
        counts = np.array([len(each) for each in widths])
        self.plans = plans
        self.variants = Traits(*np.repeat(plans, counts, 1))._replace(width=np.concatenate(widths))

        # Widths are counted in slices, the columns by which two of them differ.
        slice_ = np.array([each.step if len(each) > 1 else each.start for each in widths])
        self._fewest = np.array([each.start for each in widths]) / slice_
        self._offset = np.cumsum(counts) - counts - self._fewest
        self._fillable = plans.resident * (plans.stream_splits == 1)
        other = 1 - plans.swapped
        self._modes = np.array([plans.swapped, other, other, np.full_like(other, 2)], dtype=np.intp)
        self._units = np.array(
            [
                plans.rows * plans.cluster_rows,
                plans.width * plans.cluster_columns,
                slice_ * plans.cluster_columns,
                plans.depth * plans.cluster_splits,
            ]
        )

    def count(self, shape: Shape) -> Counts:
        """Of one shape or, for a fit, of one for each plan."""
        sizes = np.array(shape[:3])
        one = sizes.ndim == 1
        sizes = sizes.take(self._modes) if one else np.take_along_axis(sizes, self._modes, 0)
        exact = sizes / self._units
        whole = np.ceil(exact)
        down, across, slices, steps = whole[0], whole[1], whole[2], whole[3]
        all_down = down
        if not one or shape.batch != 1:
            down = np.where(shape.ragged, np.maximum(exact[0] + shape.ragged, 1), down)
            all_down = down * shape.batch

        waves = np.ceil(all_down * across / self.plans.resident)
        room = np.maximum(np.floor(waves * self._fillable / all_down), across)
        width = np.maximum(np.ceil(slices / room), self._fewest)
        across = np.ceil(slices / width)
        variant = (width + self._offset).astype(np.intp)
        return Counts(variant, down, across, all_down * across, waves, steps)
