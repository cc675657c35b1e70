"""Rematerialization, its planner, and microbatching. Internal to perfkit."""
