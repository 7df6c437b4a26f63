"""Note 04's figures, from the tiled MMA and the copies of cutedsl_tiled_copy.py."""

from typing import Any

from cutedsl_tiled_copy import copy_atom, make_copies, make_mma
from cutlass import cute

from cutegemm.lab import draw
from cutegemm.lab.capture import capture
from cutegemm.lab.layout import Layout
from cutegemm.lab.threads import ThreadMap

MATRIX = Layout.row_major(4096, 4096)
VECTORS = (2, 4, 8)


def objects() -> dict[str, Any]:
    threads, values = cute.make_layout((8, 4), stride=(4, 1)), cute.make_layout((1, 4))
    along_rows = cute.make_tiled_copy_tv(copy_atom(4), threads, values)
    return {
        "along rows": along_rows,
        **{f"mma {vector}": make_mma(vector) for vector in VECTORS},
        **{f"load {vector}": make_copies(vector)["load_a"] for vector in VECTORS},
    }


def values_of_thread_0(access: ThreadMap, title: str) -> draw.Panel:
    """Where each of its values lies, coloured by the register that holds it."""
    held = access.held_by(0)
    rows, columns = (sorted({element[mode] for element in held}) for mode in (0, 1))
    values = [[held.index((row, column)) for column in columns] for row in rows]
    return draw.grid(
        [[draw.Cell(f"V{value}", value // 2) for value in row] for row in values],
        title=title,
        row_labels=[f"row {row}" for row in rows],
        column_labels=[f"k={column}" for column in columns],
        cell_size=(36, 22),
    )


def figures() -> dict[str, draw.Panel]:
    made = capture(objects)
    return {
        "footprints": draw.above(
            *(
                draw.footprint(
                    made[f"load {vector}"].src, MATRIX, element_bytes=2, title=f"--vector {vector}"
                )
                for vector in VECTORS
            )
        ),
        "tiled-copy": draw.thread_map(
            made["along rows"].src,
            title="Threads (8,4):(4,1), values (1,4)",
            values=False,
            cell_size=(18, 16),
        ),
        "k-permutation": draw.above(
            *(
                draw.thread_map(
                    made[f"mma {vector}"].a,
                    title=f"The first rows of A, --vector {vector}",
                    values=False,
                    window=(2, made[f"mma {vector}"].a.tile[1]),
                    cell_size=(18, 16),
                )
                for vector in VECTORS
            )
        ),
        "value-order": draw.beside(
            values_of_thread_0(made["mma 4"].a, "The MMA's order"),
            values_of_thread_0(made["load 4"].src, "The load's order"),
        ),
    }
