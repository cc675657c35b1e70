"""What a manifest keeps of a fingerprint. Reading one needs no JAX."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Guards:
    """A finished fingerprint."""

    start: str  # A digest of what was known before any code ran, by which guards are filed.
    ran: tuple[str, ...]  # The user code that ran, in order.
    items: Mapping[str, str]  # What it read: a name for people, and a digest.
