"""Exercise 07: double the step, so that a stage of A is 128 rows × 128 columns of bf16.

A swizzled row cannot be wider than 128 bytes, so the tile no longer fits one TMA box. CuTe lays
out three stages, from byte 0 of shared memory, as (in elements)

    S<3,4,3> o 0 o ((8,16),(64,2),(1,3)):((64,512),(1,8192),(0,16384))

Do what tma_partition and make_fragment_A would: fill in the two gaps with plain integer
arithmetic, in bytes, then run this file. It needs no GPU.
"""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import itertools

from cutedsl_hopper_wgmma import make_smem_layout

from cutegemm.lab.capture import capture

STAGES = 3


def box_address(stage: int, box: int) -> int:
    """Where TMA must put the box that holds columns 64 × box to 64 × box + 63. `box` is 0 or 1."""
    return lab.todo()


def descriptor(stage: int, warpgroup: int, k_block: int) -> tuple[int, int]:
    """The (start, stride) of the 64 rows from 64 × warpgroup, and 16 columns from 16 × k_block."""
    return lab.todo()


def hardware_address(start: int, stride: int, row: int, column: int) -> int:
    """How TMA and WGMMA both find an element of a K-major operand with the 128-byte swizzle."""
    plain = start + row // 8 * stride + row % 8 * 128 + 2 * column
    return plain ^ (plain >> 7 & 7) << 4


def check() -> None:
    layout = capture(lambda: {"sA": make_smem_layout((128, 128, STAGES))})["sA"].swizzling_bytes(2)
    elements = list(itertools.product(range(128), range(128), range(STAGES)))
    addresses = 2 * layout(*zip(*elements, strict=True))
    held = dict(zip(addresses.tolist(), elements, strict=True))

    def expect_at(address: int, wanted: tuple[int, int, int], what: str) -> None:
        found = held.get(address, "nothing")
        lab.expect(
            found == wanted,
            f"{what} (row, column, stage) = {wanted} at byte {address}, where CuTe keeps {found}.",
        )

    for row, column, stage in elements:
        box = column // 64
        address = hardware_address(box_address(stage, box), 1024, row, column % 64)
        expect_at(address, (row, column, stage), f"with box_address({stage}, {box}), TMA puts")
    for row, column, stage in elements:
        arguments = stage, row // 64, column // 16
        address = hardware_address(*descriptor(*arguments), row % 64, column % 16)
        expect_at(address, (row, column, stage), f"with descriptor{arguments}, WGMMA looks for")


if __name__ == "__main__":
    lab.exercise(check)
