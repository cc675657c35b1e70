"""How a state's structure differs from what `init` gave, as JSON.

Only what differs is recorded, by address. All else comes from today's `init`, functions and edited settings included.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.sharding import NamedSharding

from perfkit._compat.treedefs import UndescribableError
from perfkit.checkpoint._layout import names_of
from perfkit.checkpoint._outline import ROOT, Node, Outline
from perfkit.checkpoint._references import References
from perfkit.distributed import axes_of, host_memory
from perfkit.state import Alias, Cell, Level, Object, Slot, Static

Growth = dict[str, list[Any]]


class PythonValue(enum.Enum):
    NUMBER = "number"
    TEXT = "text"


class Form(NamedTuple):
    """A leaf, without its value."""

    shape: tuple[int, ...]
    dtype: Any  # For a Python value, a `PythonValue`.
    memory: str | None  # The kind of host memory that it is offloaded to.

    @classmethod
    def of(cls, leaf: Any) -> "Form":
        if hasattr(leaf, "dtype"):
            return cls(tuple(leaf.shape), leaf.dtype, host_memory(leaf))
        return cls((), PythonValue.TEXT if isinstance(leaf, str | bytes) else PythonValue.NUMBER, None)


class Structure(NamedTuple):
    outline: Outline
    forms: Sequence[Form]
    shardings: Sequence[Any]

    @classmethod
    def of(cls, leaves: Sequence[Any], outline: Outline) -> "Structure":
        return cls(outline, list(map(Form.of, leaves)), [getattr(leaf, "sharding", None) for leaf in leaves])


class Changes(NamedTuple):
    growth: Growth
    replaced: set[str]  # The addresses of the parts that are new, or of another kind.
    lost: list[str]  # Those whose static data has changed in a way that cannot be stored.


def between(before: Structure, now: Structure, references: References) -> Changes:
    """Raises `UndescribableError`."""
    comparison = _Comparison(before, now, references)
    comparison.visit(ROOT, is_new=False)
    return Changes(comparison.growth, comparison.replaced, comparison.lost)


def is_same_state(before: Outline, now: Outline) -> bool:
    """As opposed to a part of it that the script saves, or to something else altogether."""
    old = before.nodes[ROOT]
    new = now.nodes[ROOT]
    if not _is_same_kind(old.part, new.part):
        return False
    if type(old.part) is Level and old.part.cls is dict:
        return set(old.part.data) <= set(new.part.data)
    return type(old.part) is not Level or len(new.keys) >= len(old.keys)


class _Comparison:
    def __init__(self, before: Structure, now: Structure, references: References) -> None:
        self.growth: Growth = {}
        self.replaced: set[str] = set()
        self.lost: list[str] = []
        self._references = references
        self._before = before
        self._now = now
        self._encode = references.encode

    def visit(self, address: str, *, is_new: bool) -> None:
        node = self._now.outline.nodes[address]
        old = None if is_new else self._before.outline.nodes.get(address)
        if old is None or not _is_same_kind(old.part, node.part):
            old = None
            self.replaced.add(address)
        keys = node.keys
        if old is not None and type(node.part) is Object and keys != old.keys:
            keys = [key for key in keys if key in old.keys or not self._is_attachment(address + key)]
        try:
            entry = self._whole(node) if old is None else self._difference(address, old, node, keys)
        except UndescribableError as error:
            raise UndescribableError(f"{address} needs {error}") from None
        if entry is not None:
            self.growth[address] = entry
        for key in keys:
            self.visit(address + key, is_new=old is None)

    def _is_attachment(self, address: str) -> bool:
        """Such as a logger, which the script sets on its model, and will set again."""
        part = self._now.outline.nodes[address].part
        return type(part) is Static and not self._can_encode(part.value)

    def _can_encode(self, value: Any) -> bool:
        try:
            self._encode(value)
        except UndescribableError:
            return False
        return True

    def _whole(self, node: Node) -> list[Any]:
        part = node.part
        if type(part) is Slot:
            spec = _spec_of(self._now.shardings[part.position])
            return ["leaf", names_of(node.path), self._now.forms[part.position].memory, spec]
        if type(part) is Static:
            return ["static", self._encode(part.value)]
        if type(part) is Alias:
            return ["alias", self._now.outline.target_of(part)]
        if type(part) is Cell:
            return ["variable", self._encode(part.cls), self._encode(part.metadata.value), node.keys]
        if type(part) is Object:
            return ["object", self._encode(part.cls), node.keys]
        return ["container", self._encode(part.cls), self._encode(part.data), node.keys]

    def _difference(self, address: str, old: Node, node: Node, keys: list[str]) -> list[Any] | None:
        part = node.part
        if type(part) is Slot:
            is_same = self._before.forms[old.part.position] == self._now.forms[part.position]
            return None if is_same else self._whole(node)
        if type(part) is Alias:
            is_same = self._before.outline.target_of(old.part) == self._now.outline.target_of(part)
            return None if is_same else self._whole(node)
        if type(part) is Object and keys != old.keys:
            added = [key for key in keys if key not in old.keys]
            return ["attributes", added, [key for key in old.keys if key not in keys]]
        if type(part) not in (Level, Cell):
            return None
        change, is_lost = self._references.difference(_data_of(old.part), _data_of(part))
        if is_lost and keys != old.keys:
            raise UndescribableError("keys that are not plain data")
        if is_lost:
            self.lost.append(address)
        return None if change is None and keys == old.keys else ["changed", change, keys]


def _data_of(part: Level | Cell) -> Any:
    return part.data if isinstance(part, Level) else part.metadata.value


def _spec_of(sharding: Any) -> list[list[str]] | None:
    """For each dimension, the mesh axes that split it. None for an array that is on no mesh."""
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return None
    return [list(map(str, axes_of(entry))) for entry in sharding.spec.partitions]


def _is_same_kind(old: Any, new: Any) -> bool:
    return type(old) is type(new) and getattr(old, "cls", None) is getattr(new, "cls", None)
