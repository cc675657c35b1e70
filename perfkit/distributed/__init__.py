"""Meshes, sharding rules and agreement between processes. Internal to perfkit."""
