"""Treedefs and static values as JSON, by reference to known objects and to importable names.

Treedefs cannot be pickled, and would bring back the functions of another process if they could.
"""

import enum
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

LITERALS = (type(None), bool, int, str)
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list, "frozenset": frozenset}
_PyTreeDef: Any = jax.tree_util.PyTreeDef


class UndescribableError(ValueError):
    """A value is neither plain, nor importable, nor known."""


class Encoder:
    """Turns treedefs and static values into JSON. An object in `known` is stored as its position there."""

    def __init__(self, known: Sequence[Any] = ()) -> None:
        # By identity: values that are merely equal here may differ in another process.
        self._known = known
        self._positions = {id(value): position for position, value in reversed(list(enumerate(known)))}

    def treedef(self, treedef: Any) -> Any:
        """The JSON for a treedef: None for a leaf, or a container's type, node data and children."""
        node_data = treedef.node_data()
        if node_data is None:
            return None
        return [*map(self.value, node_data), [self.treedef(child) for child in treedef.children()]]

    def value(self, value: Any) -> Any:
        """The JSON for a static value. Raises `UndescribableError` if there is none."""
        cls = type(value)
        if cls in LITERALS:
            return value
        if cls is float:
            return ["float", value.hex()]
        if cls in (tuple, list):
            return [cls.__name__, [self.value(item) for item in value]]
        if cls is dict:
            return ["dict", [[self.value(key), self.value(item)] for key, item in value.items()]]
        if id(value) in self._positions:
            return ["known", self._positions[id(value)]]
        if isinstance(value, np.dtype) and value.fields is None:
            return ["dtype", value.name]
        if cls is jax.sharding.PartitionSpec and value == jax.sharding.PartitionSpec(*value):
            return ["spec", self.value(tuple(value))]
        if cls is frozenset:
            return ["frozenset", sorted(map(self.value, value), key=str)]
        if cls is _PyTreeDef:
            return ["treedef", self.treedef(value)]
        if cls is jax.ShapeDtypeStruct and value == cls(value.shape, value.dtype, weak_type=value.weak_type):
            return ["struct", self.value(value.shape), self.value(value.dtype), value.weak_type]
        return ["import", *_import_name(value)]


def _import_name(value: Any) -> tuple[str, str]:
    """The module and the name under which `look_up` finds this very object."""
    cls = type(value)
    if value is type(None):
        return "types", "NoneType"
    module = getattr(value, "__module__", None) or cls.__module__
    if isinstance(value, enum.Enum):
        names = [f"{cls.__qualname__}.{value.name}"]
    elif callable(value):
        names = [getattr(value, "__qualname__", ""), getattr(value, "__name__", "")]
    elif module.startswith(("equinox.", "flax.", "lineax.")):  # Their sentinels.
        names = [name for name, member in vars(sys.modules[module]).items() if member is value]
    else:
        names = []
    for name in names:
        if look_up(module, name) is value:
            return module, name
    raise UndescribableError(f"a {cls.__name__} ({getattr(value, '__qualname__', cls.__qualname__)})")


def assemble(cls: type, data: Any, children: Sequence[Any]) -> Any:
    """One container of a pytree, from its node data."""
    leaves = [jax.tree.structure(0)] * len(children)
    treedef = _PyTreeDef.from_node_data_and_children(jax.tree_util.default_registry, (cls, data), leaves)
    return treedef.unflatten(children)


def look_up(module: str, name: str) -> Any:
    """The object of this name, or None. Only imported modules are searched: stored names never cause an import."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


class Decoder:
    """Turns an `Encoder`'s JSON back into treedefs and values."""

    def __init__(self, known: Callable[[], Sequence[Any]] = tuple) -> None:
        """`known` gives the counterparts of the encoder's objects. It is called only if one is needed."""
        self._known = known

    def treedef(self, data: Any) -> Any:
        """The treedef that `Encoder.treedef` described."""
        if data is None:
            return jax.tree.structure(0)
        node_data = self.value(data[0]), self.value(data[1])
        children = [self.treedef(child) for child in data[2]]
        return _PyTreeDef.from_node_data_and_children(jax.tree_util.default_registry, node_data, children)

    def value(self, data: Any) -> Any:
        """The value that `Encoder.value` described. Raises `UndescribableError` if its module is not imported."""
        match data:
            case ["float", text]:
                return float.fromhex(text)
            case ["tuple" | "list" | "frozenset" as kind, items]:
                return _SEQUENCES[kind](map(self.value, items))
            case ["dict", pairs]:
                return {self.value(key): self.value(item) for key, item in pairs}
            case ["known", position]:
                return self._known()[position]
            case ["dtype", name]:
                return np.dtype(name)
            case ["spec", axes]:
                return jax.sharding.PartitionSpec(*self.value(axes))
            case ["treedef", nodes]:
                return self.treedef(nodes)
            case ["struct", shape, dtype, weak_type]:
                return jax.ShapeDtypeStruct(self.value(shape), self.value(dtype), weak_type=weak_type)
            case ["import", module, name]:
                found = look_up(module, name)
                if found is None:
                    raise UndescribableError(f"{module}.{name}, which is not imported")
                return found
        return data
