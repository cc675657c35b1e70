"""The one place that states perfkit's version."""

__version__ = "0.1.0"
