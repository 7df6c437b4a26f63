"""Budget a tile's registers, and guard the loads of a matrix whose K is any number at all."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import itertools

import cutlass
from cutedsl_block_mma import make_copies
from cutlass import cute

from cutegemm.lab.capture import capture


def data_registers(tile_m: int, tile_n: int, warps_m: int, warps_n: int) -> int:
    """A thread's 32-bit registers for the fp32 accumulators and one 32-column slice of A and B."""
    return lab.todo()


def elements_inside(row: int, column: int, rows: int, columns: int) -> int:
    """How many of the 8 elements from (row, column) onwards belong to a rows×columns matrix."""
    return lab.todo()


def check_registers(tile_m: int, tile_n: int, warps_m: int, warps_n: int) -> None:
    answer = data_registers(tile_m, tile_n, warps_m, warps_n)

    def fragments() -> dict[str, cute.Layout]:
        atom = cute.nvgpu.warp.MmaF16BF16Op(cutlass.BFloat16, cutlass.Float32, (16, 8, 16))
        mma = cute.make_tiled_mma(atom, cute.make_layout((warps_m, warps_n, 1)))
        return {
            "tCrA": cute.make_layout(mma.partition_shape_A((tile_m, 32))),
            "tCrB": cute.make_layout(mma.partition_shape_B((tile_n, 32))),
            "tCrC": cute.make_layout(mma.partition_shape_C((tile_m, tile_n))),
        }

    a, b, c = capture(fragments).values()
    lab.expect(
        answer == (a.size + b.size) // 2 + c.size,
        f"{answer} is wrong for {tile_m}×{tile_n} and {warps_m}×{warps_n} warps, where tCrA is "
        f"{a.shape}, tCrB {b.shape} and tCrC {c.shape}. Which of them pack two to a register?",
    )


def check_loads(vectors: set[tuple[int, int]], rows: int, columns: int) -> None:
    """Walk a 128×64 tile over the matrix with the kernel's own vectors."""
    loaded = set()
    for top, left in itertools.product(range(0, 128, 32), range(0, 64, 32)):
        for row, column in sorted((top + r, left + c) for r, c in vectors):
            count = elements_inside(row, column, rows, columns)
            where = f"in a {rows}×{columns} matrix, the vector at ({row}, {column})"
            lab.expect(count in range(9), f"{where} cannot have {count} elements inside.")
            for k in range(column, column + count):
                lab.expect(row * columns + k < rows * columns, f"{where} reads past the end.")
                lab.expect(k < columns, f"{where} runs on into the next row.")
                loaded.add((row, k))
    for element in itertools.product(range(rows), range(columns)):
        lab.expect(element in loaded, f"in a {rows}×{columns} matrix, {element} is never loaded.")


def check() -> None:
    for tiling in ((128, 128, 2, 2), (128, 256, 2, 4), (256, 64, 4, 1), (64, 96, 1, 2)):
        check_registers(*tiling)
    starts = capture(make_copies)["load_a"].src.coords[:, ::8].reshape(-1, 2)
    for shape in ((128, 64), (44, 64), (128, 40), (44, 37), (1, 1)):
        check_loads({(row, column) for row, column in starts.tolist()}, *shape)


if __name__ == "__main__":
    lab.exercise(check)
