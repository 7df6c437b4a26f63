"""What each choice of type costs in error: a GEMM imitated on the CPU, one rounding at a time."""

import torch

from cutegemm.lab.note import TYPE_NAMES
from cutegemm.lab.operands import SEED

EXACT = torch.float64
DEPTHS = (16, 256, 4096)
STEP = 8  # the K of one instruction: the accumulator is rounded once for each


def error(
    k: int,
    a_type: torch.dtype = EXACT,
    b_type: torch.dtype = EXACT,
    sum_type: torch.dtype = EXACT,
    out_type: torch.dtype = EXACT,
) -> float:
    """The relative L2 error of a 128×128×k product that rounds only where a type is given."""
    generator = torch.Generator().manual_seed(SEED)
    a, b = torch.randn(2, 128, k, dtype=EXACT, generator=generator)
    exact = a @ b.T
    a, b = a.to(a_type).double(), b.to(b_type).double()
    total = torch.zeros_like(exact)
    for a_slice, b_slice in zip(a.split(STEP, dim=1), b.split(STEP, dim=1), strict=True):
        total = (total + a_slice @ b_slice.T).to(sum_type).double()
    return ((total.to(out_type).double() - exact).norm() / exact.norm()).item()


def main() -> None:
    fp16, bf16, e4m3, e5m2 = torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
    rows = {
        f"inputs {TYPE_NAMES[a]} × {TYPE_NAMES[b]}": {"a_type": a, "b_type": b}
        for a, b in ((fp16, fp16), (bf16, bf16), (e4m3, e4m3), (e4m3, e5m2))
    }
    rows |= {f"accumulator {TYPE_NAMES[t]}": {"sum_type": t} for t in (torch.float32, fp16)}
    rows |= {f"output {TYPE_NAMES[t]}": {"out_type": t} for t in (fp16, bf16)}
    print(f"{'error in %, from':20}" + "".join(f"{f'K={k}':>10}" for k in DEPTHS))
    for label, types in rows.items():
        print(f"{label:20}" + "".join(f"{100 * error(k, **types):>#10.2g}" for k in DEPTHS))


if __name__ == "__main__":
    main()
