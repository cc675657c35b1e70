"""Gradient accumulation over microbatches. Start at `_value_and_grad.py`, which explains the method."""
