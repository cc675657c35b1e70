"""The cache's settings, read from the environment each time they are needed."""

import contextlib
import math
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from perfkit import _text

DEFAULT_MAX_BYTES = 10 * 2**30


def _switch(variable: str, default: bool) -> bool:
    if not (text := os.environ.get(variable, "")).strip():
        return default
    if (is_on := _text.parse_switch(text)) is None:
        raise ValueError(f"{variable}={text!r} is not one of {', '.join(_text.SWITCHES)}.")
    return is_on


def is_cache_enabled() -> bool:
    return _switch("PERFKIT_CACHE", True)


def forces_recompile() -> bool:
    return _switch("PERFKIT_RECOMPILE", False)


def max_cache_bytes() -> int:
    text = os.environ.get("PERFKIT_CACHE_MAX_BYTES", "").strip()
    size = _text.parse_size(text) if text else DEFAULT_MAX_BYTES
    if math.isnan(size):
        with contextlib.suppress(ValueError):  # Any number that Python reads will do.
            size = float(text)
    if not 0 <= size < math.inf:
        raise ValueError(f"PERFKIT_CACHE_MAX_BYTES={text!r} is not a number of bytes, such as 2e9 or 2GB.")
    return int(size)


def cache_directory() -> Path:
    """Raises `OSError` if there is no home directory to put it in."""
    if given := os.environ.get("PERFKIT_CACHE_DIR"):
        return _in_home(os.path.expanduser, given).absolute()
    return _in_home(platformdirs.user_cache_dir, "perfkit")


def key_file() -> Path:
    return _in_home(platformdirs.user_config_dir, "perfkit") / "signing.key"


def _in_home(locate: Callable[[str], str], name: str) -> Path:
    try:
        path = locate(name)
    except RuntimeError:  # Newer platformdirs raises. Older versions, like `expanduser`, leave the tilde.
        path = "~"
    if path.startswith("~"):
        raise FileNotFoundError("there is no home directory")
    return Path(path)
