"""The stored form of a fingerprint.

It has a file of its own because manifests are read without importing JAX.
"""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Guards:
    """A finished fingerprint, as an artifact's manifest stores it."""

    start: str  # A digest of what was known before any code ran. Stored guards are looked up by it.
    ran: tuple[str, ...]  # The user code that ran, in order.
    items: Mapping[str, str]  # The digest of each thing that the code read, by a readable label.
