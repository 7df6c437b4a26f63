"""What each recipe loses in rounding a matrix of activations, on the CPU."""

import torch
from torch import Tensor

from cutegemm.lab.operands import SEED
from cutegemm.lab.scaling import BLOCK, quantise, spread

ROWS, K = 256, 4096
TYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "int8": torch.int8}
BLOCKS = {"tensor": (ROWS, K), "row": (1, K), "1x128": (1, BLOCK)}


def matrices() -> dict[str, Tensor]:
    normal = torch.randn(ROWS, K, generator=torch.Generator().manual_seed(SEED))
    found = {"normal numbers": normal}
    for name, where, times in (
        ("a row 100 times larger", (0, slice(None)), 1e2),
        ("a column 100 times larger", (slice(None), 0), 1e2),
        ("a row 100,000 times larger", (0, slice(None)), 1e5),
        ("a column 100,000 times larger", (slice(None), 0), 1e5),
    ):
        found[name] = normal.clone()
        found[name][where] *= times
    return found


def loss(x: Tensor, dtype: torch.dtype, block: tuple[int, int]) -> float:
    """The relative L2 error of the ordinary elements: all but the first row and column."""
    values, scales = quantise(x, dtype, block)
    error = values.float() * spread(scales, block, x.shape) - x
    return (error[1:, 1:].norm() / x[1:, 1:].norm()).item()


def main() -> None:
    print(f"{'error in %':29}", *(f"{name:>20}" for name in TYPES), sep=" |")
    print(f"{'':29}", *[" ".join(f"{name:>6}" for name in BLOCKS)] * len(TYPES), sep=" |")
    for name, x in matrices().items():
        groups = [
            " ".join(f"{100 * loss(x, dtype, block):6.1f}" for block in BLOCKS.values())
            for dtype in TYPES.values()
        ]
        print(f"{name:29}", *groups, sep=" |")


if __name__ == "__main__":
    main()
