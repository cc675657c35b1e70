"""Gradient accumulation over microbatches. Start at `_value_and_grad.py`, which explains the method."""

from perfkit.memory.microbatches._value_and_grad import value_and_grad

__all__ = ["value_and_grad"]
