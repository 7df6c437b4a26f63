"""Which tile and which split to run a shape with."""

from itertools import product
from math import ceil
from typing import NamedTuple

TILES_M, TILES_N, TILE_K = (64, 128), (64, 128, 256), 64
CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 6: 17, 8: 15}  # how many of each size an H100 holds
SPLITS = tuple(CLUSTERS)


class Plan(NamedTuple):
    tile_m: int
    tile_n: int
    split: int


PLANS = [Plan(*each) for each in product(TILES_M, TILES_N, SPLITS)]


def cost(shape: tuple[int, int, int], plan: Plan) -> float:
    m, n, k = shape
    waves = ceil(ceil(m / plan.tile_m) * ceil(n / plan.tile_n) / CLUSTERS[plan.split])
    return waves * (ceil(k / TILE_K / plan.split) + 8) * (plan.tile_m + plan.tile_n)


def choose(shape: tuple[int, int, int], tile_m: int = 0, tile_n: int = 0, split: int = 0) -> Plan:
    wanted = tile_m, tile_n, split
    plans = [p for p in PLANS if all(w in (0, v) for w, v in zip(wanted, p, strict=True))]
    return min(plans, key=lambda plan: cost(shape, plan))
