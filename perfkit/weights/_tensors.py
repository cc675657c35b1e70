"""`Tensor`, an array that is described before it is read, and the paths that tensors go by."""

import difflib
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

Path = tuple[str, ...]

_MAX_COMPARED = 5000  # Names, in a search for near ones.


class Tensor(NamedTuple):
    """An array of a file, a checkpoint or a state."""

    names: tuple[str, ...]  # What its source calls it. A stack of layers has one name for each.
    shape: tuple[int, ...] | None  # None if a user's function makes it, and so is the dtype.
    dtype: Any
    read: Callable[[], np.ndarray]

    @property
    def label(self) -> str:
        if len(self.names) == 1:
            return self.names[0]
        return f"{self.names[0]} to {self.names[-1]}"


def split(name: str) -> Path:
    """The parts of a name or a path. Dots and slashes both separate them."""
    return tuple(re.split(r"[./]", name))


def join(path: Path) -> str:
    """A path as users write it."""
    return "/".join(path)


def suggest(name: str, known: Collection[str]) -> str:
    """A remark on the names in `known` that are nearest to `name`, or an empty string."""
    by_path = {join(split(other)): other for other in list(known)[:_MAX_COMPARED]}
    near = difflib.get_close_matches(join(split(name)), by_path, n=2, cutoff=0.5)
    if not near:
        return ""
    return f" (near: {', '.join(by_path[path] for path in near)})"


def describe(shape: tuple[int, ...] | None, dtype: Any) -> str:
    """A type as in `float32[2,3]`."""
    if shape is None:
        return "a function's result"
    return f"{dtype}[{','.join(map(str, shape))}]"
