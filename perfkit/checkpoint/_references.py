"""Classes and static values as JSON: plain data, parts of what `init` gave, and names of harmless things.

A checkpoint may come from a stranger, so a name is looked up only in modules that are imported already, and counts
only if it is a kind of container, a constant, or something of the frameworks' own.
"""

import enum
import functools
import types
from pathlib import Path, PurePath
from typing import Any

import jax
import numpy as np

from perfkit._compat import treedefs
from perfkit._compat.treedefs import UndescribableError
from perfkit.checkpoint._outline import Outline
from perfkit.state import KINDS, LIVE, Cell, Level, Object, Static, is_namespace

_PLAIN = (type(None), int, float, complex, str, bytes, np.generic, np.dtype, PurePath, enum.Enum)
_FRAMEWORKS = ("jax", "flax", "equinox", "optax")


class References:
    """Encodes and decodes against the outline of what `init` gave. Both raise `UndescribableError`."""

    def __init__(self, outline: Outline | None) -> None:
        self._outline = outline

    def encode(self, value: Any) -> Any:
        return self._encoder.value(value)

    def decode(self, data: Any) -> Any:
        try:
            return _Decoder(lambda: self._catalog).value(data)
        except KeyError as error:
            raise UndescribableError(f"what `init` gave at {error}") from None

    def difference(self, old: Any, new: Any) -> tuple[Any, bool]:
        """Of two static values, tuples item by item, or None. Also says whether a change had to be left out."""
        if type(old) is tuple and type(new) is tuple and len(old) == len(new):
            changes = [self.difference(*pair) for pair in zip(old, new, strict=True)]
            each = [change for change, _ in changes]
            return ["each", each] if any(each) else None, any(is_lost for _, is_lost in changes)
        if Static(old) == Static(new):
            return None, False
        try:
            return ["value", self.encode(new)], False
        except UndescribableError:
            return None, not are_twins(old, new)

    def patched(self, value: Any, difference: Any) -> Any:
        if difference is None:
            return value
        if difference[0] == "value":
            return self.decode(difference[1])
        if type(value) is not tuple or len(value) != len(difference[1]):
            raise UndescribableError("the static fields that `init` gave then")
        return tuple(map(self.patched, value, difference[1]))

    @functools.cached_property
    def _encoder(self) -> "_Encoder":
        return _Encoder(self._catalog)

    @functools.cached_property
    def _catalog(self) -> Any:
        """By place and not by number, so that an edit elsewhere in `init` shifts nothing."""
        catalog: dict[str, Any] = {}

        def add(place: str, value: Any) -> None:
            if type(value) is tuple:
                for index, item in enumerate(value):
                    add(f"{place} {index}", item)
            elif getattr(value, "__module__", None) == "builtins" or isinstance(value, _PLAIN):  # Stored as such.
                return
            elif not isinstance(value, list | dict | set) and not is_namespace(value):  # These change in place.
                catalog[place] = value

        for address, node in self._outline.nodes.items() if self._outline else ():
            part = node.part
            if type(part) is Static:
                add(address, part.value)
            elif type(part) is Level:
                add(address, (part.cls, part.data))
            elif type(part) is Cell:
                add(address, (part.cls, part.metadata.value))
            elif type(part) is Object:
                add(address, part.cls)
        return catalog


def are_twins(first: Any, second: Any) -> bool:
    """Whether two unequal objects may just be from two calls of `init`, as closures and most instances would be."""
    if first is second or type(first) is not type(second):
        return False
    if isinstance(first, tuple | list):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(Static(a) == Static(b) or are_twins(a, b) for a, b in pairs)
    if isinstance(first, types.FunctionType):
        return first.__code__ is second.__code__
    return callable(first) or type(first).__eq__ is object.__eq__


class _Encoder(treedefs.Encoder):
    def __init__(self, catalog: dict[str, Any]) -> None:
        super().__init__(list(catalog.values()))
        self._places = list(catalog)

    def value(self, value: Any) -> Any:
        if type(value) is complex:
            return ["complex", value.real.hex(), value.imag.hex()]
        if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
            return ["scalar", value.dtype.name, self.value(value.item())]
        if isinstance(value, Path):
            return ["path", str(value)]
        if type(value) is set:
            return ["set", self.value(frozenset(value))]
        match data := super().value(value):
            case ["known", position]:
                return ["known", self._places[position], _name(value)]
            case ["import", module, name] if not _is_harmless(value):
                raise UndescribableError(f"{module}.{name}")
        return data


class _Decoder(treedefs.Decoder):
    def value(self, data: Any) -> Any:
        match data:
            case ["complex", real, imaginary]:
                return complex(float.fromhex(real), float.fromhex(imaginary))
            case ["scalar", dtype, number]:
                return np.dtype(dtype).type(self.value(number))
            case ["path", text]:
                return Path(text)
            case ["set", items]:
                return set(self.value(items))
            case ["known", place, name]:
                found = super().value(["known", place])
                if _name(found) != name:
                    raise UndescribableError(f"{name}, where `init` now gives {_name(found)} ({place})")
                return found
            case ["import", module, name] if not _is_harmless(super().value(data)):
                raise UndescribableError(f"{module}.{name}, which a checkpoint may not name")
        return super().value(data)


def _name(value: Any) -> str:
    return str(getattr(value, "__name__", type(value).__name__))


def _is_harmless(value: Any) -> bool:
    if isinstance(value, enum.Enum):
        return True
    if isinstance(value, type):
        is_container = KINDS[value] in LIVE or jax.tree_util.default_registry.is_node(value)
        if is_container or issubclass(value, tuple | np.generic) or value in (bool, int, float, complex):
            return True
    module = getattr(value, "__module__", None) or type(value).__module__
    return str(module).partition(".")[0] in _FRAMEWORKS
