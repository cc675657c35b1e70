"""perfkit's logger and warnings. A fallback is reported once."""

import logging
import sys
import warnings
from collections.abc import Hashable
from types import FrameType

from perfkit.errors import CacheError, CacheWarning

log = logging.getLogger("perfkit")
_reported: set[Hashable] = set()


def fallback(message: str, *, cause: Hashable = None, strict: bool = False) -> None:
    """Warn once for each `cause` (by default, each message), or raise if `strict`."""
    if strict:
        raise CacheError(message)
    warn_once(CacheWarning(message), cause)


def warn_once(warning: Warning, cause: Hashable = None) -> None:
    cause = str(warning) if cause is None else cause
    if cause not in _reported:
        _reported.add(cause)
        warn(warning)


def log_once(message: str) -> None:
    if message not in _reported:
        _reported.add(message)
        log.warning(message)


def warn(warning: Warning) -> None:
    """Point at the user's line, however deep in perfkit this is."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("perfkit.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)
