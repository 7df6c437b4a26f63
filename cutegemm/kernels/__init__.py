"""Device code: one Hopper kernel, assembled in gemm.py from the parts beside it."""
