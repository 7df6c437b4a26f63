"""The calls as PyTorch sees them: custom ops, gradients, autocast, layers and the compiler."""
