"""Note 01 in C++: build minimal_gemm.cu, check it against cuBLAS and time it."""

from cutegemm import lab


def validate(spec: lab.Spec) -> None:
    if spec.case.shape != (16, 8, 8):
        raise ValueError("this kernel is one instruction, and its shape is 16 8 8")


NOTE = lab.Note(cases=[lab.Case(16, 8, 8), lab.Case(16, 8, 8, c=True)], validate=validate)
KERNEL = lab.Cuda(NOTE, __file__)

if __name__ == "__main__":
    lab.main(KERNEL)
