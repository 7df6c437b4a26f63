"""A fused Hopper GEMM for PyTorch, written in the CuTe DSL."""

__version__ = "0.1.0"
