"""From a problem to the kernel that solves it, in plain Python."""
