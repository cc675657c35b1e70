"""Live objects to flat arrays and back. Internal to perfkit."""
