"""A model of how Hopper's tensor cores add FP8 products, on the CPU.

The rule is the one that MMA-Sim (github.com/microsoft/MMA-Sim) gives for this instruction.
"""

import torch
from torch import Tensor

BITS = 14  # that the accumulator keeps, counting the leading one. A float32 has 24.
DEPTH, STEP = 32, 128  # of an instruction, and between promotions


def exponent(x: Tensor) -> Tensor:
    """The power of two that each number's exponent field stands for; a low one for a zero."""
    size = x.double().abs()
    power = size.clamp_min(torch.finfo(x.dtype).smallest_normal).frexp().exponent - 1
    return torch.where(size == 0, -200, power)


def chop(x: Tensor, top: Tensor) -> Tensor:
    """Keep BITS places, from the place of 2^top down, and drop the rest."""
    unit = (top - (BITS - 1)).double().exp2()
    return (x / unit).trunc() * unit


def wgmma(a: Tensor, b: Tensor, acc: Tensor) -> Tensor:
    """acc + a @ b.T by one instruction, for FP8 `a` (M, 32) and `b` (N, 32)."""
    terms = torch.cat([a.double()[:, None] * b.double(), acc[..., None]], -1)
    top = torch.maximum((exponent(a)[:, None] + exponent(b)).amax(-1), exponent(acc))
    total = chop(terms, top[..., None]).sum(-1)
    return chop(total, exponent(total))


def multiply(a: Tensor, b: Tensor, promote: bool) -> Tensor:
    """a @ b.T as the kernel sums it, in float32."""
    acc, run = torch.zeros(len(a), len(b)), STEP if promote else a.shape[1]
    for step_a, step_b in zip(a.split(run, 1), b.split(run, 1), strict=True):
        partial = torch.zeros_like(acc, dtype=torch.float64)
        for deep in zip(step_a.split(DEPTH, 1), step_b.split(DEPTH, 1), strict=True):
            partial = wgmma(*deep, partial)
        acc += partial.float()
    return acc


def one_large_product(rows: int, k: int) -> Tensor:
    """Rows of 128, 1, 1, 1, ... The product of two is 16,384, and then k − 1 ones."""
    x = torch.ones(rows, k)
    x[:, 0] = 128
    return x.to(torch.float8_e4m3fn)


def main() -> None:
    print(f"{'K':>5} {'exact':>9} {'narrow':>9} {'promoted':>9}")
    for k in (128, 256, 4096):
        x = one_large_product(1, k)
        sums = (x.double().square().sum(), multiply(x, x, False), multiply(x, x, True))
        print(f"{k:5}", *(f"{total.item():9,.0f}" for total in sums))


if __name__ == "__main__":
    main()
