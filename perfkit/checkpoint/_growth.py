"""How training changed the structure of a state, such as by adding a variable or widening a dtype.

At a save, `find_growth` lists by address what differs from the state that `init` gave, as JSON. On a resume,
`apply_growth` makes the same changes to what `init` gives today. Only what differs is recorded, so all else comes
from today's `init`, functions and edited settings included.
"""

import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from perfkit._compat import layouts, nnx, treedefs
from perfkit._compat.treedefs import UndescribableError
from perfkit.checkpoint._layout import StoredLeaf, names_of
from perfkit.checkpoint._outline import ROOT, Names, OutlineNode, References, StateOutline
from perfkit.distributed import axes_of, host_memory, in_memory, placement_of
from perfkit.state import Alias, Cell, Level, Object, Position, Slot, Static, Template, blank_object, template_of_state

_KEY_IMPLEMENTATIONS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}

# By address, a JSON list that starts with the kind of change. `_GrownStateBuilder.build` shows every kind.
Growth = dict[str, list[Any]]


class PythonValue(enum.Enum):
    """Takes the place of a dtype, for a leaf that is no array."""

    NUMBER = "number"
    TEXT = "text"
    POSITION = "position"


class LeafForm(NamedTuple):
    """A leaf, without its value."""

    shape: tuple[int, ...]
    dtype: Any  # For a Python value, a `PythonValue`.
    memory: str | None  # The kind of host memory that it is offloaded to.

    @classmethod
    def of(cls, leaf: Any) -> "LeafForm":
        if hasattr(leaf, "dtype"):
            return cls(tuple(leaf.shape), leaf.dtype, host_memory(leaf))
        if isinstance(leaf, str | bytes):
            return cls((), PythonValue.TEXT, None)
        if isinstance(leaf, Position):
            return cls((), PythonValue.POSITION, None)
        return cls((), PythonValue.NUMBER, None)


class Structure(NamedTuple):
    """A state without its values: its outline, and the form and sharding of each leaf."""

    outline: StateOutline
    forms: Sequence[LeafForm]
    shardings: Sequence[Any]

    @classmethod
    def of(cls, leaves: Sequence[Any], outline: StateOutline) -> "Structure":
        forms = list(map(LeafForm.of, leaves))
        shardings = [getattr(leaf, "sharding", None) for leaf in leaves]
        return cls(outline, forms, shardings)


class StructureChanges(NamedTuple):
    """The result of `find_growth`."""

    growth: Growth
    replaced: set[str]  # The addresses of the parts that are new, or of another kind.
    lost: list[str]  # Those whose static data has changed in a way that cannot be stored.


def find_growth(before: Structure, now: Structure, references: References) -> StructureChanges:
    """Describe how `now` differs from `before`. Raises `UndescribableError` if JSON cannot say it."""
    comparison = _GrowthFinder(before, now, references)
    comparison.visit(ROOT, is_new=False)
    return StructureChanges(comparison.growth, comparison.replaced, comparison.lost)


def apply_growth(
    template: Template,
    outline: StateOutline,
    growth: Growth,
    stored: Mapping[Names, StoredLeaf],
    references: References,
    mesh: Mesh | None,
) -> Template:
    """Make the template of the grown state. Raises `UndescribableError` if `growth` does not fit `template`.

    New arrays that were on a mesh go to `mesh`, or else to the one that the template's arrays are on.
    """
    if mesh is None:
        mesh = _mesh_of(template)
    builder = _GrownStateBuilder(template, outline, growth, stored, references, mesh)
    try:
        state = builder.build(ROOT)
    except (KeyError, RecursionError) as error:
        raise UndescribableError(f"a part that `init` no longer gives ({error})") from None
    return template_of_state(state, is_ours=True)


def is_same_state(before: StateOutline, now: StateOutline) -> bool:
    """Whether `now` is the state that began as `before`, and not a part of it or something else altogether."""
    old = before.nodes[ROOT]
    new = now.nodes[ROOT]
    if not _is_same_kind(old.part, new.part):
        return False
    if type(old.part) is not Level:
        return True
    if old.part.cls is dict:
        return set(old.part.data) <= set(new.part.data)
    return len(new.keys) >= len(old.keys)


class _GrowthFinder:
    """Walks today's structure from the root, and notes each part that is not as `init` gave it."""

    def __init__(self, before: Structure, now: Structure, references: References) -> None:
        self.growth: Growth = {}
        self.replaced: set[str] = set()
        self.lost: list[str] = []
        self._references = references
        self._before = before
        self._now = now
        self._encode = references.encode

    def visit(self, address: str, *, is_new: bool) -> None:
        """Compare the part at `address` and all below it. It `is_new` if a part above it is."""
        node = self._now.outline.nodes[address]
        old = None
        if not is_new:
            old = self._before.outline.nodes.get(address)
        if old is None or not _is_same_kind(old.part, node.part):
            old = None
            self.replaced.add(address)
        keys = node.keys
        if old is not None and type(node.part) is Object and keys != old.keys:
            keys = [key for key in keys if key in old.keys or not self._is_attachment(address + key)]
        try:
            entry: list[Any] | None
            if old is None:
                entry = self._whole(node)
            else:
                entry = self._difference(address, old, node, keys)
        except UndescribableError as error:
            raise UndescribableError(f"{address} needs {error}") from None
        if entry is not None:
            self.growth[address] = entry
        for key in keys:
            self.visit(address + key, is_new=old is None)

    def _is_attachment(self, address: str) -> bool:
        """Whether it is something like a logger, which the script sets on its model and will set again."""
        part = self._now.outline.nodes[address].part
        return type(part) is Static and not self._can_encode(part.value)

    def _can_encode(self, value: Any) -> bool:
        try:
            self._encode(value)
        except UndescribableError:
            return False
        return True

    def _whole(self, node: OutlineNode) -> list[Any]:
        """The entry that builds a part from nothing."""
        part = node.part
        if type(part) is Slot:
            if self._now.forms[part.position].dtype is PythonValue.POSITION:
                raise UndescribableError("a loader or generator that `init` did not give")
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

    def _difference(self, address: str, old: OutlineNode, node: OutlineNode, keys: list[str]) -> list[Any] | None:
        """The entry that turns `old` into `node`, or None if they are alike."""
        part = node.part
        if type(part) is Slot:
            if self._before.forms[old.part.position] == self._now.forms[part.position]:
                return None
            return self._whole(node)
        if type(part) is Alias:
            if self._before.outline.target_of(old.part) == self._now.outline.target_of(part):
                return None
            return self._whole(node)
        if type(part) is Object and keys != old.keys:
            added = [key for key in keys if key not in old.keys]
            removed = [key for key in old.keys if key not in keys]
            return ["attributes", added, removed]
        if type(part) not in (Level, Cell):
            return None
        change, is_lost = self._references.difference(_data_of(old.part), _data_of(part))
        if is_lost and keys != old.keys:
            raise UndescribableError("keys that are not plain data")
        if is_lost:
            self.lost.append(address)
        if change is None and keys == old.keys:
            return None
        return ["changed", change, keys]


def _data_of(part: Level | Cell) -> Any:
    if isinstance(part, Level):
        return part.data
    return part.metadata.value


def _spec_of(sharding: Any) -> list[list[str]] | None:
    """For each dimension, the mesh axes that split it. None for an array that is on no mesh."""
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return None
    return [list(map(str, axes_of(entry))) for entry in sharding.spec.partitions]


def _mesh_of(template: Template) -> Any:
    for leaf in template.leaves:
        placement = placement_of(leaf)
        if isinstance(placement, NamedSharding):
            return placement.mesh
    return None


def _is_same_kind(old: Any, new: Any) -> bool:
    return type(old) is type(new) and getattr(old, "cls", None) is getattr(new, "cls", None)


class _GrownStateBuilder:
    """Makes a state whose leaves are the template's, or stand-ins for the stored ones."""

    def __init__(
        self,
        template: Template,
        outline: StateOutline,
        growth: Growth,
        stored: Mapping[Names, StoredLeaf],
        references: References,
        mesh: Any,
    ) -> None:
        self._mesh = mesh
        self._references = references
        self._template = template
        self._outline = outline
        self._growth = growth
        self._stored = stored
        self._decode = references.decode
        self._built: dict[str, Any] = {}
        # Closures may refer to these, so they are filled anew and not replaced.
        self._own_objects = dict(zip(map(id, template.graph.table), template.objects, strict=False))

    def build(self, address: str) -> Any:
        """Make the part at `address`, with all below it."""
        match self._growth.get(address):
            case None:
                node = self._outline.nodes[address]
                return self._as_before(address, node, node.keys)
            case ["changed", change, keys]:
                return self._as_before(address, self._outline.nodes[address], keys, change)
            case ["attributes", added, removed]:
                node = self._outline.nodes[address]
                keys = [key for key in dict.fromkeys([*node.keys, *added]) if key not in removed]
                return self._as_before(address, node, keys)
            case ["leaf", names, memory, spec]:
                return self._stand_in(address, self._stored[tuple(names)], memory, spec)
            case ["static", data]:
                return self._decode(data)
            case ["alias", target]:
                return self._shared(target)
            case ["variable", cls, metadata, keys]:
                return self._variable(address, nnx.new_variable(self._decode(cls)), self._decode(metadata), keys)
            case ["object", cls, keys]:
                return self._object(address, object.__new__(self._decode(cls)), keys)
            case ["container", cls, data, keys]:
                return self._container(address, self._decode(cls), self._decode(data), keys)
            case entry:
                raise UndescribableError(f"a record that this perfkit does not know ({str(entry)[:40]})")

    def _shared(self, address: str) -> Any:
        if address in self._built:
            return self._built[address]
        return self.build(address)

    def _as_before(self, address: str, node: OutlineNode, keys: list[str], change: Any = None) -> Any:
        part = node.part
        if type(part) is Slot:
            return self._template.leaves[part.position]
        if type(part) is Static:
            return part.value
        if type(part) is Alias:
            return self._shared(self._outline.target_of(part))
        if type(part) is Level:
            return self._container(address, part.cls, self._references.patched(part.data, change), keys)
        if self._template.is_ours:
            live = self._own_objects[id(part)]
        else:
            live = blank_object(part)
        if type(part) is Cell:
            return self._variable(address, live, self._references.patched(part.metadata.value, change), keys)
        return self._object(address, live, keys)

    def _container(self, address: str, cls: type, data: Any, keys: list[str]) -> Any:
        return treedefs.assemble(cls, data, [self.build(address + key) for key in keys])

    def _variable(self, address: str, variable: Any, metadata: Any, keys: list[str]) -> Any:
        self._built[address] = variable
        nnx.set_metadata(variable, dict(metadata))
        nnx.set_values([variable], [self.build(address + key) for key in keys])
        return variable

    def _object(self, address: str, live: Any, keys: list[str]) -> Any:
        self._built[address] = live
        vars(live).clear()
        for key in keys:
            nnx.set_attribute(live, key.removeprefix("."), self.build(address + key))
        return live

    def _stand_in(self, address: str, stored: StoredLeaf, memory: str | None, spec: Any) -> Any:
        """Make a leaf of the stored type, which holds no data of its own."""
        if stored.kind == "literal":
            return stored.literal_value()
        if stored.kind == "python":
            return np.zeros((), stored.dtype).item()
        if stored.kind in ("numpy", "scalar"):
            return np.broadcast_to(np.zeros((), stored.dtype), stored.shape)
        dtype: Any = stored.dtype
        if stored.kind == "key":
            dtype = jax.random.key_dtype(_KEY_IMPLEMENTATIONS[stored.dtype])
        earlier = self._earlier_leaf(address, stored.shape)
        sharding = placement_of(earlier)
        if sharding is None:
            sharding = self._saved_sharding(spec, stored.shape)
        if sharding is not None or memory is not None:
            sharding = in_memory(sharding, memory)
            sharding = layouts.placement(sharding, layouts.order_of(layouts.of_leaf(earlier)))
        return jax.ShapeDtypeStruct(stored.shape, dtype, sharding=sharding, weak_type=stored.kind == "weak")

    def _earlier_leaf(self, address: str, shape: tuple[int, ...]) -> Any:
        """The leaf that `init` gives at `address`, if it has this shape."""
        node = self._outline.nodes.get(address)
        if node is None or type(node.part) is not Slot:
            return None
        leaf = self._template.leaves[node.part.position]
        if getattr(leaf, "shape", None) != shape:
            return None
        return leaf

    def _saved_sharding(self, spec: list[list[str]] | None, shape: tuple[int, ...]) -> Any:
        """The sharding that an array was saved with, as far as today's mesh allows it."""
        if spec is None or self._mesh is None:
            return None
        sizes = self._mesh.shape
        entries = []
        for axes, size in zip(spec, shape, strict=False):
            fits = all(axis in sizes for axis in axes) and size % math.prod(sizes[axis] for axis in axes) == 0
            entries.append(tuple(axes) if axes and fits else None)
        return NamedSharding(self._mesh, jax.P(*entries))
