"""Find a swizzle for rows of any width. The checks use the kernel's own ldmatrix copy."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

from cutedsl_block_copy import make_copies

from cutegemm.lab.capture import capture
from cutegemm.lab.layout import Layout, Swizzle
from cutegemm.lab.traffic import bank_conflicts

ROWS = 128


def swizzle_for(columns: int) -> tuple[int, int, int]:
    """(bits, base, shift) for a row-major tile of bf16 with 16, 32, 64, 128 or 256 columns.

    ldmatrix must have no conflicts, and `bits` must be as small as that allows.
    """
    return lab.todo()


def check() -> None:
    ldmatrix = capture(make_copies)["s2r_a"].src
    for columns in (64, 128, 256, 32, 16):
        bits, base, shift = swizzle_for(columns)
        answer = f"({bits}, {base}, {shift}) for {columns} columns"
        lab.expect(min(bits, base) >= 0, f"{answer} has a negative part.")
        lab.expect(shift >= bits, f"{answer} reads bits that it changes: CuTe needs shift >= bits.")
        lab.expect(base >= 3, f"{answer} breaks up the 16-byte rows that ldmatrix reads.")

        plain = Layout.row_major(ROWS, columns)
        swizzled = Layout(plain.shape, plain.stride, Swizzle(bits, base, shift))
        before, after = (
            bank_conflicts(ldmatrix, layout, element_bytes=2, tile=(ROWS, columns))
            for layout in (plain, swizzled)
        )
        print(f"{columns} columns: {before.ways}-way with no swizzle, {after.ways}-way with yours")
        lab.expect(
            after.conflicts == 0,
            f"{answer} leaves conflicts. Write the offsets of rows 0 to 7 in binary: "
            "which bits differ, and which of those do not choose the bank?",
        )
        lab.expect(2**bits == before.ways, f"{answer} works, but fewer bits would do.")


if __name__ == "__main__":
    lab.exercise(check)
