"""The stored form of the `state` item: nested dictionaries of arrays that plain Orbax reads, and notes on them.

The notes say what each leaf was, such as a weak array, a key or a Python number, and hold `extra` and `metrics`. They
are the item's custom metadata, so the item is whole without the executables beside it. `prepare_weights` makes the
item, and `read_contents` describes a stored one.

A dtype that TensorStore lacks, such as uint4, is stored in a wider one, and the notes say which it was.
"""

import collections
import functools
import json
import math
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np

from perfkit._compat import arrays, orbax, orbax_arrays, safe_compile
from perfkit._compat.orbax import ocp
from perfkit.checkpoint import _integrity
from perfkit.checkpoint._optimizers import OptaxState
from perfkit.checkpoint._outline import Names, StateOutline
from perfkit.checkpoint._tagged import load_user_json
from perfkit.distributed import in_memory, is_process_local, without_mesh
from perfkit.errors import CheckpointError
from perfkit.state import Alias, KeyPath, Template, UnsupportedLeafError, path_names, path_text, template_of_state

FORMAT = 2
_MAX_PATHS = 1024  # Of one shared leaf.
POSITION = "position"  # In place of a dtype, for a literal leaf that holds a position in the data for each rank.

Slots = dict[Names, tuple[str, int]]  # For each stored path, the path as Python and the position among the leaves.

_dtype_name = functools.cache(str)  # NumPy builds a dtype's name anew each time.


class Unaudited(TypedDict):
    """The note on a step that was saved before the audits had cleared it."""

    last_good_step: int | None


class StoredLeaf(NamedTuple):
    """One leaf in a checkpoint. The notes hold its fields in this order."""

    shape: tuple[int, ...]
    dtype: str
    # "jax", "weak", "key", "numpy", "scalar" (NumPy's), "python", "literal", or "unknown" from plain Orbax.
    kind: str
    literal: Any = None  # For text, huge integers and positions, which Orbax does not get.

    @property
    def is_in_orbax(self) -> bool:
        """Whether Orbax holds its data. Otherwise the notes say all there is to it."""
        return self.kind != "literal" and 0 not in self.shape  # Orbax refuses empty arrays.

    def literal_value(self) -> Any:
        """The value of a leaf of the kind "literal"."""
        if self.dtype == "bytes":
            return bytes.fromhex(self.literal)
        return self.literal


@dataclass(frozen=True)
class StoredPath:
    """A leaf's `Names`, wrapped so that `jax.tree` takes them for one leaf."""

    parts: Names


@dataclass(frozen=True)
class ItemContents:
    """What a `state` item holds."""

    leaves: dict[Names, StoredLeaf]
    tree: Any  # The structure that Orbax expects, with a `StoredPath` for each leaf.
    unaudited: Unaudited | None = None
    origin: Mapping[str, Any] = field(default_factory=dict)  # The fields of an `OriginRecord`.
    optimizers: list[OptaxState] | None = None  # None if the item does not record them.
    aliases: Mapping[Names, Names] = field(default_factory=dict)  # The stored path for a shared leaf's others.
    ledger: Any = None  # This and the next as JSON.
    profiles: Any = None
    format: int = 0  # That of plain Orbax is 0.

    @functools.cached_property
    def is_plain_orbax(self) -> bool:
        return any(stored.kind == "unknown" for stored in self.leaves.values())


class ItemNotes:
    """The custom metadata of a `state` item. Each entry is JSON text, so that Orbax passes it through untouched."""

    def __init__(self, texts: Mapping[str, Any]) -> None:
        self.format: int = texts["format"]
        self._texts = texts

    def get(self, name: str) -> Any:
        """Parse one entry. None if it is missing."""
        return json.loads(self._texts.get(name, "null"))

    @property
    def extra(self) -> Any:
        return self._user_json("extra")

    @property
    def metrics(self) -> Any:
        return self._user_json("metrics")

    @property
    def keep_best(self) -> Any:
        pair = self.get("keep_best")
        if not pair:
            return None
        return tuple(pair)

    def _user_json(self, name: str) -> Any:
        if self.format == 1:  # It had no tags.
            return self.get(name)
        return load_user_json(self._texts[name])


class PreparedWeights(NamedTuple):
    """A state as Orbax takes it, and what the ranks compare before they save it."""

    arguments: ocp.args.PyTreeSave
    types: dict[str, str]  # With several ranks, each leaf's type by its label.
    local: dict[str, Any]  # The values that are no global arrays, of which Orbax stores one process's.
    size: int  # In bytes, before compression.


def prepare_weights(
    leaves: Sequence[Any], slots: Slots, places: Mapping[int, list[str]], texts: Mapping[str, str], *, has_peers: bool
) -> PreparedWeights:
    """Arrange a state's leaves as the `state` item.

    `places` are what is stored for the positions among them, and `texts` the notes, apart from those on the leaves.
    """
    notes = []
    values = {}
    types = {}
    local: dict[str, Any] = {"extra": texts["extra"]}
    for names, (label, position) in slots.items():
        if position in places:
            notes.append([names, *StoredLeaf((), POSITION, "literal", places[position])])
            continue
        stored, value = _store(leaves[position], label)
        notes.append([names, *stored])
        if has_peers:
            is_local = is_process_local(value)
            reach = "local" if is_local else "global"
            types[label] = f"{reach} {stored.dtype}{list(stored.shape)}"
            if is_local and stored.kind == "literal":
                local[label] = stored.literal
            elif is_local:  # Orbax refuses a device array that one process holds alone.
                value = np.array(value)
                local[label] = value
        if stored.is_in_orbax:
            values[names] = value
    if not values:
        raise ValueError("The state holds no arrays or numbers, so there is nothing to save.")
    metadata = {"perfkit": {"format": FORMAT, "leaves": json.dumps(notes), **texts}}
    arguments = ocp.args.PyTreeSave(_nest(values.items()), custom_metadata=metadata)
    size = sum(math.prod(value.shape) * value.dtype.itemsize for value in values.values())
    return PreparedWeights(arguments, types, local, size)


def read_notes(item: Any) -> ItemNotes | None:
    """Read the notes of a `state` item. None for an item of plain Orbax."""
    _integrity.check_metadata(item)
    metadata = orbax.custom_metadata(item)
    if not isinstance(metadata, Mapping) or "perfkit" not in metadata:
        return None
    notes = ItemNotes(metadata["perfkit"])
    if notes.format > FORMAT:
        raise CheckpointError(f"{item} has format {notes.format}, which needs a newer perfkit than this one.")
    return notes


def read_contents(item: Any) -> ItemContents:
    """Describe a `state` item from its metadata, without reading any array."""
    notes = read_notes(item)
    if notes is None:
        return _read_plain_contents(item)
    leaves = {tuple(names): StoredLeaf(tuple(shape), *rest) for names, shape, *rest in notes.get("leaves")}
    tree = tree_of(names for names, stored in leaves.items() if stored.is_in_orbax)
    optimizers = notes.get("optimizers")
    if optimizers is not None:
        optimizers = [OptaxState(tuple(path), *rest) for path, *rest in optimizers]
    aliases = {tuple(other): tuple(names) for names, others in notes.get("aliases") or () for other in others}
    return ItemContents(
        leaves,
        tree,
        unaudited=notes.get("unaudited"),
        origin=notes.get("origin") or {},
        optimizers=optimizers,
        aliases=aliases,
        ledger=notes.get("ledger"),
        profiles=notes.get("profiles"),
        format=notes.format,
    )


def tree_of(paths: Iterable[Names]) -> dict[str, Any]:
    """Nested dictionaries with a `StoredPath` at each of these paths."""
    return _nest((names, StoredPath(names)) for names in paths)


def template_of(state: Any, *, is_ours: bool = False) -> Template:
    """Split a state into its structure and its leaves. Raises `TypeError` for a leaf that cannot be saved."""
    try:
        return template_of_state(state, is_ours=is_ours)
    except UnsupportedLeafError as error:
        raise TypeError(
            f"state{path_text(error.path_in(state))} is a {type(error.leaf).__name__}, which a checkpoint cannot "
            "hold. Register its type as a pytree, or save what it takes to rebuild it as `extra`."
        ) from None


def names_of(path: KeyPath) -> Names:
    """The stored path of the leaf at `path`. A state that is a single array is stored as "value"."""
    return path_names(path) or ("value",)


def slots_of(outline: StateOutline) -> Slots:
    """Give each leaf its stored path. Raises `ValueError` if Orbax would write two of them to one place."""
    slots: Slots = {}
    labels_by_location: dict[str, str] = {}
    for _, node in outline.slots:
        names = names_of(node.path)
        label = f"state{path_text(node.path)}"
        location = posixpath.normpath(f"{'.'.join(names)}/_")
        other = labels_by_location.setdefault(location, label)
        if other != label or names in slots:
            raise ValueError(f"{other} and {label} would have the same name in Orbax. Rename one of them.")
        slots[names] = label, node.part.position
    return slots


def other_paths(outline: StateOutline) -> dict[Names, list[Names]]:
    """For the stored path of each leaf in a shared NNX object or variable, the other paths that lead to it."""
    aliases = collections.defaultdict(list)
    for node in outline.nodes.values():
        is_shared = type(node.part) is Alias and node.path[: len(node.part.path)] != node.part.path  # And no cycle.
        if is_shared:
            aliases[path_names(node.part.path)].append(path_names(node.path))
    found = {}
    for _, node in outline.slots if aliases else ():
        paths = [names_of(node.path)]
        for path in paths:  # The list grows, since a shared object may hold shared ones.
            for length in range(len(path) + 1):
                others = [alias + path[length:] for alias in aliases.get(path[:length], ())]
                paths += [other for other in others if len(paths) < _MAX_PATHS and other not in paths]
        if len(paths) > 1:
            found[paths[0]] = paths[1:]
    return found


def _store(leaf: Any, label: str) -> tuple[StoredLeaf, Any]:
    """Describe a leaf for the notes, and give the value that Orbax gets. Raises if it would not come back."""
    if isinstance(leaf, jax.Ref):
        leaf = leaf[...]
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise TypeError(f"{label} is a {type(leaf).__name__}, which has no data to save.")
    if isinstance(leaf, jax.Array):
        if leaf.is_deleted():
            raise ValueError(f"{label} has been deleted. If a step took it as a donation, save what the step returned.")
        if not _is_storable(arrays.physical(leaf).dtype):
            raise TypeError(f"{label} has the dtype {leaf.dtype}, which a checkpoint cannot hold.")
        if arrays.is_key(leaf):
            kind = "key"
        elif leaf.weak_type:
            kind = "weak"
        else:
            kind = "jax"
        return StoredLeaf(leaf.shape, _dtype_name(leaf.dtype), kind), arrays.physical(leaf)
    if isinstance(leaf, bytes):
        return StoredLeaf((), "bytes", "literal", leaf.hex()), None
    if isinstance(leaf, str):
        return StoredLeaf((), "str", "literal", leaf), None
    if isinstance(leaf, int) and not -(2**63) <= leaf < 2**63:
        return StoredLeaf((), "int", "literal", leaf), None
    if isinstance(leaf, np.ma.MaskedArray | np.matrix):
        raise TypeError(
            f"{label} is a {type(leaf).__name__}, which would come back as a plain array. Convert it first."
        )
    host = np.asarray(leaf)
    if not _is_storable(host.dtype):
        raise TypeError(f"{label} has the dtype {host.dtype}, which a checkpoint cannot hold.")
    if isinstance(leaf, np.ndarray):
        kind = "numpy"
    elif isinstance(leaf, np.generic):
        kind = "scalar"
    else:
        kind = "python"
    return StoredLeaf(host.shape, str(host.dtype), kind), host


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


def _read_plain_contents(item: Any) -> ItemContents:
    leaves = {}

    def note(path: KeyPath, metadata: Any) -> StoredPath:
        names = path_names(path)
        dtype = getattr(metadata, "dtype", None)
        shape = getattr(metadata, "shape", None) or ()
        leaves[names] = StoredLeaf(tuple(shape), str(dtype or "str"), "unknown")
        return StoredPath(names)

    tree = jax.tree.map_with_path(note, ocp.PyTreeCheckpointHandler().metadata(item).tree)
    return ItemContents(leaves, tree)


def widen_for_storage(value: Any) -> Any:
    """Cast an array whose dtype TensorStore lacks to one that holds all its values."""
    if not isinstance(value, jax.Array | np.ndarray):
        return value
    return cast(value, orbax_arrays.stored_as(value.dtype))


def narrow_as_saved(value: Any, dtype_name: str) -> Any:
    """Undo `widen_for_storage`, for a value that was read."""
    if not isinstance(value, jax.Array | np.ndarray):
        return value
    dtype = _narrow_dtype(dtype_name)
    if dtype is None:
        return value
    return cast(value, dtype)


@functools.cache
def _narrow_dtype(name: str) -> np.dtype[Any] | None:
    """The dtype of this name if it is stored in a wider one, and otherwise None."""
    if name not in np.sctypeDict:  # Such as a key's.
        return None
    dtype = np.dtype(name)
    if orbax_arrays.stored_as(dtype) == dtype:
        return None
    return dtype


def cast(value: Any, dtype: Any) -> Any:
    """A host or device array in another dtype, placed as it was."""
    if value.dtype == dtype:
        return value
    if isinstance(value, np.ndarray):
        return value.astype(dtype)
    on_devices = in_memory(value.sharding, None)
    with without_mesh():
        result = _caster(dtype, on_devices)(jax.device_put(value, on_devices))
        return jax.device_put(result, value.sharding)


@functools.lru_cache(maxsize=64)
def _caster(dtype: Any, sharding: Any) -> Any:
    return safe_compile.safe_jit(lambda array: array.astype(dtype), out_shardings=sharding)
