"""What runs while the DSL traces, and what runs in the compiled function. Needs no GPU."""

import sys

import cutlass
from cutlass import cute


@cute.jit
def offsets(rows: cutlass.Int32, columns: cutlass.Constexpr[int]) -> None:
    layout = cute.make_layout((rows, columns), stride=(columns, 1))
    print("tracing: the layout is", layout)
    for row in range(rows):
        print("tracing: the row is", row)
        cute.printf("running: row {} starts at {}", row, layout((row, 0)))


if __name__ == "__main__":
    compiled = cute.compile(offsets, cutlass.Int32(0), 8, options="--gpu-arch sm_90a")
    sys.stdout.flush()  # printf has a buffer of its own
    compiled(2)
    compiled(3)
