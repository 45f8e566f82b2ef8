"""The training loop, and training a step at a time."""
