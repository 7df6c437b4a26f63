"""Design the copy that no MMA constrains: 128 threads that load a row-major 32×64 tile of bf16.

Every request must move 16 bytes a thread, and touch as few lines as those 512 bytes can.
"""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

from cutedsl_tiled_copy import copy_atom
from cutlass import cute

from cutegemm.lab.capture import capture
from cutegemm.lab.layout import Layout
from cutegemm.lab.traffic import sectors


def threads() -> cute.Layout:
    """(row, column) in a grid of threads -> the index of the thread there."""
    return lab.todo()


def values() -> cute.Layout:
    """(row, column) in one thread's patch of elements -> the index of the value there."""
    return lab.todo()


def check() -> None:
    given = capture(lambda: {"threads": threads(), "values": values()})
    for name, layout in given.items():
        lab.expect(len(layout.extents) == 2, f"{name}() needs two modes, unlike {layout}.")
        lab.expect(
            sorted(layout(range(layout.size))) == list(range(layout.size)),
            f"{name}() must hit each of 0 to {layout.size - 1} once, unlike {layout}.",
        )
    lab.expect(given["threads"].size == 128, f"that is {given['threads'].size} threads, not 128.")
    lab.expect(given["values"].size % 8 == 0, "one load moves 8 values: give a thread 8, or 16.")

    def build() -> dict[str, cute.TiledCopy]:
        return {"load": cute.make_tiled_copy_tv(copy_atom(8), threads(), values())}

    load = capture(build)["load"].src
    try:
        cost = sectors(load, Layout.row_major(4096, 4096), element_bytes=2, tile=(32, 64))
    except ValueError as error:
        lab.expect(False, f"{error}.")
    print(cost)
    lab.expect(
        cost.lines == 4 * cost.requests,
        "512 bytes fit in 4 lines. Which way do consecutive threads run in your grid, and how far?",
    )


if __name__ == "__main__":
    lab.exercise(check)
