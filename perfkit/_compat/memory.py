"""Reading a list's items as addresses and reference counts, to tell quickly what they are and who else holds them.

The shortcut for addresses checks at import that it works on this interpreter, and has a plain fallback.
"""

import ctypes
import struct
import sys
from typing import Any

_WORD = struct.calcsize("P")
# A list is an object header, a length, a pointer to its items and a capacity.
_ITEMS_OFFSET = object.__basicsize__ + _WORD


def _identities_in_one_piece(items: list[Any]) -> bytes:
    return ctypes.string_at(ctypes.c_void_p.from_address(id(items) + _ITEMS_OFFSET).value or 0, _WORD * len(items))


def _identities_one_by_one(items: list[Any]) -> bytes:
    return struct.pack(f"{len(items)}P", *map(id, items))


def _knows_lists() -> bool:
    has_layout = sys.implementation.name == "cpython" and list.__basicsize__ == _ITEMS_OFFSET + 2 * _WORD
    return has_layout and _identities_in_one_piece([None, True]) == _identities_one_by_one([None, True])


# `identities(items)` gives the `id` of each item of a list, packed as bytes.
identities = _identities_in_one_piece if _knows_lists() else _identities_one_by_one


def _count_for_sole_owner() -> int:
    owner = [object()]
    listed = [owner[0]]
    return max(map(sys.getrefcount, listed))


# What `map(sys.getrefcount, items)` shows for an item that one thing besides `items` holds. Python versions differ.
SOLE_OWNER = _count_for_sole_owner()
