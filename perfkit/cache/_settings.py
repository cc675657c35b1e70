"""The cache's settings, read from the environment each time they are needed."""

import contextlib
import math
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from perfkit import _text

DEFAULT_MAX_BYTES = 10 * 2**30


def is_cache_enabled() -> bool:
    """Whether executables and records are kept at all. `PERFKIT_CACHE=0` turns that off."""
    return _switch("PERFKIT_CACHE", default=True)


def forces_recompile() -> bool:
    """Whether `PERFKIT_RECOMPILE` says to ignore what is stored."""
    return _switch("PERFKIT_RECOMPILE", default=False)


def max_cache_bytes() -> int:
    """The size limit of the disk cache, from `PERFKIT_CACHE_MAX_BYTES`."""
    text = os.environ.get("PERFKIT_CACHE_MAX_BYTES", "").strip()
    if not text:
        return DEFAULT_MAX_BYTES
    size = _text.parse_size(text)
    if math.isnan(size):
        with contextlib.suppress(ValueError):  # Any number that Python reads will do.
            size = float(text)
    if not 0 <= size < math.inf:
        raise ValueError(f"PERFKIT_CACHE_MAX_BYTES={text!r} is not a number of bytes, such as 2e9 or 2GB.")
    return int(size)


def cache_directory() -> Path:
    """The root of the disk cache. Raises `OSError` if there is no home directory to put it in."""
    given = os.environ.get("PERFKIT_CACHE_DIR")
    if given:
        return _in_home(os.path.expanduser, given).absolute()
    return _in_home(platformdirs.user_cache_dir, "perfkit")


def key_file() -> Path:
    """Where perfkit keeps the signing key that it generates. Raises `OSError` if there is no home directory."""
    return _in_home(platformdirs.user_config_dir, "perfkit") / "signing.key"


def _switch(variable: str, *, default: bool) -> bool:
    text = os.environ.get(variable, "")
    if not text.strip():
        return default
    is_on = _text.parse_switch(text)
    if is_on is None:
        raise ValueError(f"{variable}={text!r} is not one of {', '.join(_text.SWITCHES)}.")
    return is_on


def _in_home(locate: Callable[[str], str], name: str) -> Path:
    try:
        path = locate(name)
    except RuntimeError:  # Newer platformdirs raises. Older versions, like `expanduser`, leave the tilde.
        path = "~"
    if path.startswith("~"):
        raise FileNotFoundError("there is no home directory")
    return Path(path)
