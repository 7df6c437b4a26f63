"""Softmax, the norms and the rotary embedding: kernels that make one pass over each row."""
