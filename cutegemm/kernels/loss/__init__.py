"""The kernel that turns a head's logits into losses, and into their gradient."""
