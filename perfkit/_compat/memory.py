"""Reading CPython's own memory, to tell quickly whether containers have changed.

Each shortcut checks at import that it works on this interpreter, and has a plain fallback.
"""

import ctypes
import struct
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_WORD = struct.calcsize("P")
# A list is an object header, a length, a pointer to its items and a capacity.
_ITEMS_OFFSET = object.__basicsize__ + _WORD
# A dictionary is an object header, a length and then, up to Python 3.12, a version (PEP 509).
_VERSION_OFFSET = object.__basicsize__ + _WORD


def _identities_in_one_piece(items: list[Any]) -> bytes:
    return ctypes.string_at(ctypes.c_void_p.from_address(id(items) + _ITEMS_OFFSET).value or 0, _WORD * len(items))


def _identities_one_by_one(items: list[Any]) -> bytes:
    return struct.pack(f"{len(items)}P", *map(id, items))


def _knows_lists() -> bool:
    has_layout = sys.implementation.name == "cpython" and list.__basicsize__ == _ITEMS_OFFSET + 2 * _WORD
    return has_layout and _identities_in_one_piece([None, True]) == _identities_one_by_one([None, True])


identities = _identities_in_one_piece if _knows_lists() else _identities_one_by_one


def _version_reader(dicts: Sequence[dict[Any, Any]]) -> Callable[[], bytes]:
    addresses = np.array([id(table) + _VERSION_OFFSET for table in dicts], np.intp)
    first = int(addresses.min())
    indices = (addresses - first) // 8
    interface = {"version": 3, "shape": (int(indices.max()) + 1,), "typestr": "=u8", "data": (first, True)}
    # A view that spans all of them. Only the words inside the dictionaries, which it keeps alive, are ever read.
    words = np.asarray(types.SimpleNamespace(__array_interface__=interface, dicts=tuple(dicts)))
    return lambda: words[indices].tobytes()


def _knows_versions() -> bool:
    if not _knows_lists() or sys.version_info >= (3, 13) or _WORD != 8:
        return False
    instance = type("Probe", (), {})()
    instance.value = 0
    read = _version_reader([vars(instance)])
    seen = [read(), read()]
    object.__setattr__(instance, "value", 1)
    return seen[0] == seen[1] != read()


_HAS_VERSIONS = _knows_versions()


def version_reader(dicts: Sequence[dict[Any, Any]]) -> Callable[[], bytes] | None:
    """A function whose result changes whenever any of `dicts` does, or None if Python does not keep track."""
    is_plain = all(type(table) is dict for table in dicts)  # An OrderedDict can be reordered unseen.
    return _version_reader(dicts) if _HAS_VERSIONS and dicts and is_plain else None
