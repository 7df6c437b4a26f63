"""Whole models, beside eager PyTorch and Inductor. docs/models.md gives the method."""
