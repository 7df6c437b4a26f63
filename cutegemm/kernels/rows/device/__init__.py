"""The device code of the row kernels."""
