"""Orbax checkpoints that carry executables. Internal to perfkit."""
