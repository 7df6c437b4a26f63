"""Weights of 4 and 8 bits: the tensor, its formats, and the ways into and out of a model."""
