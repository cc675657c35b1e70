"""Checking a checkpointer's arguments: its directory, its numbers, and Orbax's options.

Orbax accepts many paths and options with which it later loses a save. They are refused here, before anything is
written.
"""

import contextlib
import dataclasses
import operator
import os
import re
from collections.abc import Iterator
from typing import Any

from etils import epath

from perfkit._compat import orbax
from perfkit._compat.orbax import ocp
from perfkit._text import printable
from perfkit.errors import CheckpointError

# epath also lists s3, az and hf, but Orbax hands TensorStore every other URL as if it were a local path.
_SCHEME = "gs"

# Orbax saves under most such paths without a word, and then cannot read what it wrote.
_UNUSABLE = {
    r"(?s)\[.+\]": "Orbax takes square brackets in a path for a pattern",
    r"\*\*": "Orbax takes two asterisks in a path for a pattern",
    r"\.__lock(/|$)": "TensorStore keeps names that end in .__lock for itself",
    "[\ud800-\udfff]": "its name is not valid UTF-8",
}
if os.sep != "\\":
    _UNUSABLE[r"\\"] = "TensorStore takes a backslash in a path for a slash"

# For an argument of `Checkpointer`, the options that would make Orbax ignore it.
_OVERRIDING_OPTIONS = {
    "max_to_keep": ["preservation_policy"],
    "save_interval_steps": ["save_decision_policy", "should_save_fn"],
}


def resolve(directory: Any) -> epath.Path:
    """Turn the user's directory into an absolute path, or a URL that Orbax can write to."""
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"The checkpoint directory must be a path, not {directory!r}.")
    text = os.fspath(directory)
    if not text:
        raise ValueError('The checkpoint directory is an empty string. For the current one, pass ".".')
    if "://" in text:
        _check_url(text)
        return epath.Path(text)
    absolute = os.path.abspath(os.path.expanduser(text))
    path = epath.Path(absolute)
    if "://" in str(path) and not str(path).startswith(f"{_SCHEME}://"):  # epath reads /s3/x as a URL, for one.
        raise CheckpointError(
            f"{printable(absolute)} cannot be used for checkpoints: Orbax takes it for {printable(str(path))}, and "
            "cannot write there. Reach it through a symbolic link with another name."
        )
    return path


def _check_url(url: str) -> None:
    scheme, _, rest = url.partition("://")
    if scheme == _SCHEME and rest.partition("/")[0]:
        return
    if scheme == _SCHEME:
        cause = "it names no bucket"
    elif scheme == "file":
        cause = "Orbax takes no file:// URL. Pass the plain path"
    else:
        cause = f"Orbax cannot write to {scheme}://, only to {_SCHEME}:// and to paths. Mount it, and pass the path"
    raise CheckpointError(printable(f"{url} cannot be used for checkpoints: {cause}."))


def whole_number(name: str, value: Any, least: int) -> int:
    """Check that the argument `name` is an integer of at least `least`, and return it as an `int`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number


def merge_options(options: Any, max_to_keep: Any, save_interval_steps: Any) -> ocp.CheckpointManagerOptions:
    """Put `Checkpointer`'s own arguments into Orbax's options. Raises `ValueError` if they conflict."""
    if options is not None and not isinstance(options, ocp.CheckpointManagerOptions):
        raise TypeError(f"options must be an orbax.checkpoint.CheckpointManagerOptions, not {options!r}.")
    if options is None:
        options = ocp.CheckpointManagerOptions()
    given = {}
    if max_to_keep is not None:
        given["max_to_keep"] = whole_number("max_to_keep", max_to_keep, 1)
    interval = whole_number("save_interval_steps", save_interval_steps, 1)
    if interval != 1:
        given["save_interval_steps"] = interval
    for name, value in given.items():
        default = getattr(ocp.CheckpointManagerOptions, name)
        if getattr(options, name) not in (default, value):
            raise ValueError(f"{name}={value} contradicts options.{name}={getattr(options, name)}. Give only one.")
        for rival in _OVERRIDING_OPTIONS[name]:
            if getattr(options, rival) is not None:
                raise ValueError(f"{name}={value} would be overridden by options.{rival}. Give only one.")
    return dataclasses.replace(options, **given)


def check(directory: epath.Path) -> None:
    """Raise if `directory` cannot hold a run. Call it within `opening`, which completes the message."""
    for pattern, cause in _UNUSABLE.items():
        if re.search(pattern, str(directory)):
            raise ValueError(f"{cause}. Choose another name.")
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError("it is a file")
    if (directory / orbax.STEP_METADATA).exists():
        raise IsADirectoryError(f"it is one step of a run; pass {directory.parent}")


@contextlib.contextmanager
def opening(directory: epath.Path) -> Iterator[None]:
    """Turn a failure to open `directory` into a `CheckpointError` that names it."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{printable(str(directory))} cannot be used for checkpoints: {error}") from error
