"""perfkit's logger, and the functions that give its warnings.

A fault such as a full disk comes up again and again, so the `_once` functions remember what they have reported.
"""

import logging
import sys
import warnings
from collections.abc import Hashable
from types import FrameType

from perfkit.errors import CacheError, CacheWarning

log = logging.getLogger("perfkit")
_reported: set[Hashable] = set()


def fallback(message: str, *, cause: Hashable = None, strict: bool = False) -> None:
    """Report that the cache could not be used: one `CacheWarning` for each `cause`, or `CacheError` if `strict`."""
    if strict:
        raise CacheError(message)
    warn_once(CacheWarning(message), cause)


def warn_once(warning: Warning, cause: Hashable = None) -> None:
    """Warn, unless this process has already warned of `cause`. By default the cause is the message."""
    if cause is None:
        cause = str(warning)
    if cause not in _reported:
        _reported.add(cause)
        warn(warning)


def log_once(message: str) -> None:
    """Log `message` as a warning, unless this process has already reported it."""
    if message not in _reported:
        _reported.add(message)
        log.warning(message)


def warn(warning: Warning) -> None:
    """Give a warning that points at the user's line, however deep in perfkit the caller is."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("perfkit.", "contextlib")):
        frame = frame.f_back
        level += 1
    warnings.warn(warning, stacklevel=level)
