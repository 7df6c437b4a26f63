"""Note 02 in C++: build mixed_precision_gemm.cu, check it against cuBLAS and time it."""

import torch

from cutegemm import lab

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def validate(spec: lab.Spec) -> None:
    k = 32 if spec.case.dtype == E4M3 else 8
    if spec.case.shape != (16, 8, k):
        raise ValueError(f"this kernel is one instruction, and its shape is 16 8 {k}")


NOTE = lab.Note(
    cases=[
        lab.Case(16, 8, 8, torch.bfloat16, out_dtype=torch.float32),
        lab.Case(16, 8, 8, torch.bfloat16, c=True),
        lab.Case(16, 8, 32, E4M3, b_dtype=E5M2, out_dtype=torch.float32, c=True),
    ],
    validate=validate,
)
KERNEL = lab.Cuda(NOTE, __file__)

if __name__ == "__main__":
    lab.main(KERNEL)
