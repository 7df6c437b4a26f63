"""Who holds which element of a tile: the thread-value maps of a tiled MMA or a tiled copy."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cutegemm.lab.layout import Integers, Layout

WARP = 32


@dataclass(frozen=True, eq=False)
class ThreadMap:
    """A TV layout, (thread, value) -> column-major index in `tile`, read as coordinates.

    `atom_values` is how many of a thread's values one instruction moves, where an atom fixes that.
    Two maps are equal when they are the same function, however each language spelled it.
    """

    tv: Layout
    tile: tuple[int, int]
    atom_values: int | None = None

    def __post_init__(self) -> None:
        if len(self.tv.extents) != 2:
            raise ValueError(f"a TV layout has a thread mode and a value mode, unlike {self.tv}")
        if self.coords[..., 1].max() >= self.tile[1]:
            raise ValueError(f"{self.tv} reaches outside its {self.tile[0]}×{self.tile[1]} tile")

    @property
    def threads(self) -> int:
        return self.tv.extents[0]

    @property
    def values(self) -> int:
        return self.tv.extents[1]

    @cached_property
    def coords(self) -> Integers:
        """`coords[thread, value]` is that value's (row, column)."""
        index = self.tv(np.arange(self.threads)[:, None], np.arange(self.values))
        return np.stack([index % self.tile[0], index // self.tile[0]], axis=-1)

    def held_by(self, thread: int) -> list[tuple[int, int]]:
        """A thread's elements as (row, column), in the order of its values."""
        return [(row, column) for row, column in self.coords[thread].tolist()]

    def owners(self, row: int, column: int) -> list[tuple[int, int]]:
        """Every (thread, value) that holds an element."""
        found = np.argwhere((self.coords == (row, column)).all(axis=-1))
        return [(thread, value) for thread, value in found.tolist()]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ThreadMap)
            and (self.tile, self.atom_values) == (other.tile, other.atom_values)
            and np.array_equal(self.coords, other.coords)
        )

    def __str__(self) -> str:
        first = " ".join(f"({row},{column})" for row, column in self.held_by(0)[:8])
        return (
            f"{self.tile[0]}×{self.tile[1]}, {self.threads} threads × {self.values} values; "
            f"thread 0 holds {first}{' ...' if self.values > 8 else ''}"
        )


@dataclass(frozen=True)
class Mma:
    """A tiled MMA's operands: A is (M, K), B is (N, K) and C is (M, N)."""

    a: ThreadMap
    b: ThreadMap
    c: ThreadMap


@dataclass(frozen=True)
class Copy:
    """A tiled copy: what each thread reads and what it writes.

    The two differ only where the instruction passes data between threads, as `ldmatrix` does.
    """

    src: ThreadMap
    dst: ThreadMap
