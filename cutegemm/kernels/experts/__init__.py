"""The small kernels round a layer of experts: sorting tokens by expert, and adding results up."""
