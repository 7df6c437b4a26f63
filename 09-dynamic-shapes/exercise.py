"""Exercise 09: measure what a plan wastes, and then share the work so that no SM idles.

Fill in the two gaps, then run this file. It needs no GPU.
"""

from collections import Counter
from itertools import product
from math import isclose

from cost_model import CLUSTERS, TILE_K, Plan, Shape

from cutegemm import lab

SMS = CLUSTERS[1]


def useful(shape: Shape, plan: Plan) -> float:
    """Of the multiply-adds that all the SMs could do while the plan runs, the part that is wanted.

    Count the main loops alone. A wave lasts as long as its block with the most steps.
    """
    return lab.todo()


def stream_k(tiles: int, steps: int, blocks: int, block: int) -> list[tuple[int, int, int]]:
    """This block's work, as pieces (tile, first step, number of steps).

    Together the blocks must do each step of each tile once. None may have two steps more than
    another, and as every piece costs an epilogue, there must be fewer than tiles + blocks pieces.
    """
    return lab.todo()


def simulate(shape: Shape, plan: Plan) -> float:
    """Run the tiles one by one, each on the cluster that is free first."""
    m, n, k = shape
    steps = Counter(step % plan.split for step in range(len(range(0, k, TILE_K))))  # by block
    free_at, wanted = [0] * CLUSTERS[plan.split], 0
    for top, left in product(range(0, m, plan.tile_m), range(0, n, plan.tile_n)):
        free_at[free_at.index(min(free_at))] += max(steps.values())
        wanted += min(plan.tile_m, m - top) * min(plan.tile_n, n - left) * k
    return wanted / (SMS * max(free_at) * plan.tile_m * plan.tile_n * TILE_K)


def check_useful() -> None:
    for shape, plan, hint in [
        ((1536, 2816, 4096), Plan(128, 256, 1), "One full wave of full tiles wastes nothing."),
        ((1, 33792, 4096), Plan(128, 256, 1), "Rows past M are multiplied too."),
        ((1152, 4096, 4096), Plan(128, 256, 1), "A part-filled wave lasts as long as a full one."),
        ((512, 1024, 4096), Plan(128, 128, 4), "Only 30 clusters of 4 fit, on 120 of the SMs."),
        ((201, 1000, 9000), Plan(128, 128, 6), "K is padded too, and shares are whole steps."),
    ]:
        answer = useful(shape, plan)
        lab.expect(
            isclose(answer, simulate(shape, plan)), f"useful({shape}, {plan}) = {answer}. {hint}"
        )


def check_stream_k() -> None:
    for tiles, steps, blocks in [(5, 8, 4), (144, 64, SMS), (8, 256, SMS), (7, 10, 3), (2, 1, 5)]:
        problem = f"with {tiles} tiles of {steps} steps on {blocks} blocks,"
        work = [stream_k(tiles, steps, blocks, block) for block in range(blocks)]
        pieces = [piece for own in work for piece in own]
        done = Counter((tile, first + i) for tile, first, count in pieces for i in range(count))
        wanted = Counter(product(range(tiles), range(steps)))
        for tile, step in done | wanted:
            times, due = done[tile, step], wanted[tile, step]
            lab.expect(
                times == due,
                f"{problem} step {step} of tile {tile} is done {times} times, not {due}.",
            )
        loads = [sum(count for _, _, count in own) for own in work]
        lab.expect(
            max(loads) - min(loads) <= 1,
            f"{problem} one block has {max(loads)} steps and another {min(loads)}.",
        )
        lab.expect(
            len(pieces) < tiles + blocks,
            f"{problem} there are {len(pieces)} pieces. Give each block steps that follow on.",
        )


def check() -> None:
    check_useful()
    check_stream_k()


if __name__ == "__main__":
    lab.exercise(check)
