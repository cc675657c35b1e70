"""The `state` item: nested dictionaries of arrays that plain Orbax reads, and notes on what they were.

The notes are the item's custom metadata, so the item is whole without the executables beside it.
"""

import functools
import json
import math
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from perfkit._compat import arrays, orbax, orbax_arrays
from perfkit._compat.orbax import ocp
from perfkit.checkpoint import _extra, _integrity
from perfkit.checkpoint._outline import Outline
from perfkit.distributed import is_process_local
from perfkit.errors import CheckpointError
from perfkit.state import KeyPath, Template, UnsupportedLeafError, path_names, path_text, template_of_state

FORMAT = 2
Names = tuple[str, ...]
Slots = dict[Names, tuple[str, int]]  # For each stored path, the path as Python and the position among the leaves.


class Stored(NamedTuple):
    """One leaf in a checkpoint."""

    shape: tuple[int, ...]
    dtype: str
    # "jax", "weak", "key", "numpy", "scalar" (NumPy's), "python", "literal", or "unknown" from plain Orbax.
    kind: str
    literal: Any = None  # For text and huge integers, which Orbax does not get.

    @property
    def is_in_orbax(self) -> bool:
        return self.kind != "literal" and 0 not in self.shape  # Orbax refuses empty arrays.

    def literal_value(self) -> Any:
        return bytes.fromhex(self.literal) if self.dtype == "bytes" else self.literal


@dataclass(frozen=True)
class Contents:
    """What a `state` item holds."""

    leaves: dict[Names, Stored]
    tree: Any  # The structure that Orbax expects, with `Names` wrapped in `Name` for leaves.
    unaudited: Mapping[str, Any] | None = None  # If it was saved before the audits ran, its `last_good_step`.
    origin: Mapping[str, Any] = field(default_factory=dict)  # The fields of an `_origin.Record`.


class Notes:
    """The custom metadata of a `state` item. Each entry is JSON text, so that Orbax passes it through untouched."""

    def __init__(self, texts: Mapping[str, Any]) -> None:
        self.format: int = texts["format"]
        self._texts = texts

    def get(self, name: str) -> Any:
        return json.loads(self._texts.get(name, "null"))

    @property
    def extra(self) -> Any:
        return self._users("extra")

    @property
    def metrics(self) -> Any:
        return self._users("metrics")

    @property
    def keep_best(self) -> Any:
        return tuple(self.get("keep_best") or ()) or None

    def _users(self, name: str) -> Any:
        return self.get(name) if self.format == 1 else _extra.loads(self._texts[name])


@dataclass(frozen=True)
class Name:
    parts: Names


def template_of(state: Any, *, is_ours: bool = False) -> Template:
    try:
        return template_of_state(state, is_ours=is_ours)
    except UnsupportedLeafError as error:
        raise TypeError(
            f"state{path_text(error.path_in(state))} is a {type(error.leaf).__name__}, which a checkpoint cannot "
            "hold. Register its type as a pytree, or save what it takes to rebuild it as `extra`."
        ) from None


def names_of(path: KeyPath) -> Names:
    return path_names(path) or ("value",)


def slots_of(outline: Outline) -> Slots:
    slots: Slots = {}
    joined: dict[str, str] = {}
    for _, node in outline.slots:
        names = names_of(node.path)
        label = f"state{path_text(node.path)}"
        other = joined.setdefault(posixpath.normpath(f"{'.'.join(names)}/_"), label)
        if other != label or names in slots:
            raise ValueError(f"{other} and {label} would have the same name in Orbax. Rename one of them.")
        slots[names] = label, node.part.position
    return slots


class Prepared(NamedTuple):
    arguments: ocp.args.PyTreeSave
    types: dict[str, str]  # With several ranks, each leaf's type by its label.
    local: dict[str, Any]  # The values that are no global arrays, of which Orbax stores one process's.
    size: int  # In bytes, before compression.


def prepare(leaves: Sequence[Any], slots: Slots, texts: Mapping[str, str], *, has_peers: bool) -> Prepared:
    """`texts` are the notes, apart from those on the leaves."""
    notes, values, types = [], {}, {}
    local: dict[str, Any] = {"extra": texts["extra"]}
    for names, (label, position) in slots.items():
        stored, value = _store(leaves[position], label)
        notes.append([names, *stored])
        if has_peers:
            is_local = is_process_local(value)
            types[label] = f"{'local' if is_local else 'global'} {stored.dtype}{list(stored.shape)}"
            if is_local:  # Orbax refuses a device array that one process holds alone.
                value = local[label] = np.array(value) if stored.kind != "literal" else stored.literal
        if stored.is_in_orbax:
            values[names] = value
    if not values:
        raise ValueError("The state holds no arrays or numbers, so there is nothing to save.")
    metadata = {"perfkit": {"format": FORMAT, "leaves": json.dumps(notes), **texts}}
    arguments = ocp.args.PyTreeSave(_nest(values.items()), custom_metadata=metadata)
    size = sum(math.prod(value.shape) * value.dtype.itemsize for value in values.values())
    return Prepared(arguments, types, local, size)


def _store(leaf: Any, label: str) -> tuple[Stored, Any]:
    if isinstance(leaf, jax.Ref):
        leaf = leaf[...]
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise TypeError(f"{label} is a {type(leaf).__name__}, which has no data to save.")
    if isinstance(leaf, jax.Array):
        if leaf.is_deleted():
            raise ValueError(f"{label} has been deleted. If a step took it as a donation, save what the step returned.")
        if not _is_storable(arrays.physical(leaf).dtype):
            raise TypeError(f"{label} has the dtype {leaf.dtype}, which a checkpoint cannot hold.")
        kind = "key" if arrays.is_key(leaf) else "weak" if leaf.weak_type else "jax"
        return Stored(leaf.shape, _name_of(leaf.dtype), kind), arrays.physical(leaf)
    if isinstance(leaf, bytes):
        return Stored((), "bytes", "literal", leaf.hex()), None
    if isinstance(leaf, str) or (isinstance(leaf, int) and not -(2**63) <= leaf < 2**63):
        return Stored((), "str" if isinstance(leaf, str) else "int", "literal", leaf), None
    if isinstance(leaf, np.ma.MaskedArray | np.matrix):
        raise TypeError(
            f"{label} is a {type(leaf).__name__}, which would come back as a plain array. Convert it first."
        )
    host = np.asarray(leaf)
    if not _is_storable(host.dtype):
        raise TypeError(f"{label} has the dtype {host.dtype}, which a checkpoint cannot hold.")
    kind = "numpy" if isinstance(leaf, np.ndarray) else "scalar" if isinstance(leaf, np.generic) else "python"
    return Stored(host.shape, str(host.dtype), kind), host


_name_of = functools.cache(str)  # NumPy builds a dtype's name anew each time.


@functools.cache
def _is_storable(dtype: np.dtype[Any]) -> bool:
    is_numeric = dtype == np.bool_ or jax.dtypes.issubdtype(dtype, np.number)
    return is_numeric and dtype.isnative and orbax_arrays.can_store(dtype)


def _nest(items: Iterable[tuple[Names, Any]]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for names, value in items:
        branch = tree
        for name in names[:-1]:
            branch = branch.setdefault(name, {})
        branch[names[-1]] = value
    return tree


def read_notes(item: Any) -> Notes | None:
    """None for an item of plain Orbax."""
    _integrity.check_metadata(item)
    metadata = orbax.custom_metadata(item)
    if not isinstance(metadata, Mapping) or "perfkit" not in metadata:
        return None
    notes = Notes(metadata["perfkit"])
    if notes.format > FORMAT:
        raise CheckpointError(f"{item} has format {notes.format}, which needs a newer perfkit than this one.")
    return notes


def read_contents(item: Any) -> Contents:
    if (notes := read_notes(item)) is None:
        return _read_plain_contents(item)
    leaves = {tuple(names): Stored(tuple(shape), *rest) for names, shape, *rest in notes.get("leaves")}
    tree = _nest((names, Name(names)) for names, stored in leaves.items() if stored.is_in_orbax)
    return Contents(leaves, tree, notes.get("unaudited"), notes.get("origin") or {})


def _read_plain_contents(item: Any) -> Contents:
    leaves = {}

    def note(path: KeyPath, metadata: Any) -> Name:
        names = path_names(path)
        dtype = getattr(metadata, "dtype", None)
        leaves[names] = Stored(tuple(getattr(metadata, "shape", None) or ()), str(dtype or "str"), "unknown")
        return Name(names)

    tree = jax.tree.map_with_path(note, ocp.PyTreeCheckpointHandler().metadata(item).tree)
    return Contents(leaves, tree)
