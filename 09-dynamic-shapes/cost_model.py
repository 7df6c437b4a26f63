"""Which tile and which split to run a shape with. The figures are an H100 SXM's."""

from itertools import product
from math import ceil, hypot
from typing import NamedTuple

Shape = tuple[int, int, int]

TILES_M, TILES_N, TILE_K = (64, 128), (64, 128, 256), 64
CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 6: 17, 8: 15}  # how many of each size run at once
SPLITS = tuple(CLUSTERS)


class Plan(NamedTuple):
    tile_m: int
    tile_n: int
    split: int

    def __str__(self) -> str:
        return f"{self.tile_m}x{self.tile_n}/{self.split}"

    def tiles(self, shape: Shape) -> int:
        return ceil(shape[0] / self.tile_m) * ceil(shape[1] / self.tile_n)

    def waves(self, shape: Shape) -> int:
        return ceil(self.tiles(shape) / CLUSTERS[self.split])

    def steps(self, shape: Shape) -> int:
        """Of the block that has the most."""
        return ceil(shape[2] / TILE_K / self.split)


class Costs(NamedTuple):
    """In microseconds, and for a tile of 128 × 256. fit.py finds them."""

    multiply: float  # a step's wgmmas
    load: float  # a step's 384 rows of A and B
    zero_fill: float  # more, for each row of A's tile that lies past M
    megabyte: float  # to or from DRAM
    start: float  # from a block's launch to its first full stage
    store: float  # the epilogue
    reduce: float  # more, when it reads other blocks' sums


H100 = Costs(
    multiply=0.58, load=0.42, zero_fill=0.002, megabyte=0.31, start=2.4, store=1.4, reduce=3.1
)

LARGEST = Plan(128, 256, 1)
PLANS = [Plan(*each) for each in product(TILES_M, TILES_N, SPLITS)]
# The twelve that fit.py shortlists: all that is ever compiled, unless a flag asks for another.
KERNELS = [
    *(Plan(64, 64, split) for split in (2, 6)),
    *(Plan(64, 128, split) for split in (1, 2, 6)),
    *(Plan(64, 256, split) for split in (1, 2, 6)),
    *(Plan(128, 128, split) for split in (1, 6)),
    *(Plan(128, 256, split) for split in (1, 2)),
]


def cost(shape: Shape, plan: Plan, costs: Costs = H100) -> float:
    """The predicted time, in microseconds."""
    m, n, k = shape
    area = plan.tile_m * plan.tile_n / (128 * 256)
    load = costs.load * (plan.tile_m + plan.tile_n) / 384 + costs.zero_fill * (-m % plan.tile_m)
    step = max(costs.multiply * area, load)  # the ring lets the two overlap
    loops = plan.waves(shape) * plan.steps(shape) * step
    memory = costs.megabyte * 2 * (m * k + n * k + m * n) / 1e6
    ends = costs.start + area * (costs.store + costs.reduce * (plan.split > 1))
    return hypot(loops, memory) + plan.waves(shape) * ends


def choose(shape: Shape, tile_m: int = 0, tile_n: int = 0, split: int = 0) -> Plan:
    """The cheapest of KERNELS or, if any part is given, of all the plans that have those parts."""
    given = tile_m, tile_n, split
    fitting = [p for p in PLANS if all(g in (0, part) for g, part in zip(given, p, strict=True))]
    return min(fitting if any(given) else KERNELS, key=lambda plan: cost(shape, plan))
