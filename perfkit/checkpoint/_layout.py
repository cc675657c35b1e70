"""The stored form of the `state` item: nested dictionaries of arrays that plain Orbax reads, and notes on them.

The notes say what each leaf was, such as a weak array, a key or a Python number, and hold `extra` and `metrics`. They
are the item's custom metadata, so the item is whole without the executables beside it. `prepare_weights` makes the
item, and `read_contents` describes a stored one.

Two things need converting. `extra` and `metrics` are JSON with tags, so that tuples and keys that are not strings
come back. A dtype that TensorStore lacks, such as uint4, is stored in a wider one, and the notes say which it was.
"""

import enum
import functools
import json
import math
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from perfkit._compat import arrays, orbax, orbax_arrays, safe_compile
from perfkit._compat.orbax import ocp
from perfkit.checkpoint import _integrity
from perfkit.checkpoint._outline import StateOutline
from perfkit.distributed import in_memory, is_process_local, without_mesh
from perfkit.errors import CheckpointError
from perfkit.state import KeyPath, Template, UnsupportedLeafError, path_names, path_text, template_of_state

FORMAT = 2
_MAX_JSON_DEPTH = 100
_TUPLE = "__tuple__"
_ITEMS = "__items__"

Names = tuple[str, ...]
Slots = dict[Names, tuple[str, int]]  # For each stored path, the path as Python and the position among the leaves.

_name_of = functools.cache(str)  # NumPy builds a dtype's name anew each time.


class StoredLeaf(NamedTuple):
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
class StoredPath:
    parts: Names


@dataclass(frozen=True)
class ItemContents:
    """What a `state` item holds."""

    leaves: dict[Names, StoredLeaf]
    tree: Any  # The structure that Orbax expects, with `Names` wrapped in `Name` for leaves.
    unaudited: Mapping[str, Any] | None = None  # If it was saved before the audits ran, its `last_good_step`.
    origin: Mapping[str, Any] = field(default_factory=dict)  # The fields of an `_origin.Record`.


class ItemNotes:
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
        return self.get(name) if self.format == 1 else load_user_json(self._texts[name])


class PreparedWeights(NamedTuple):
    arguments: ocp.args.PyTreeSave
    types: dict[str, str]  # With several ranks, each leaf's type by its label.
    local: dict[str, Any]  # The values that are no global arrays, of which Orbax stores one process's.
    size: int  # In bytes, before compression.


def prepare_weights(
    leaves: Sequence[Any], slots: Slots, texts: Mapping[str, str], *, has_peers: bool
) -> PreparedWeights:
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
    return PreparedWeights(arguments, types, local, size)


def read_notes(item: Any) -> ItemNotes | None:
    """None for an item of plain Orbax."""
    _integrity.check_metadata(item)
    metadata = orbax.custom_metadata(item)
    if not isinstance(metadata, Mapping) or "perfkit" not in metadata:
        return None
    notes = ItemNotes(metadata["perfkit"])
    if notes.format > FORMAT:
        raise CheckpointError(f"{item} has format {notes.format}, which needs a newer perfkit than this one.")
    return notes


def read_contents(item: Any) -> ItemContents:
    if (notes := read_notes(item)) is None:
        return _read_plain_contents(item)
    leaves = {tuple(names): StoredLeaf(tuple(shape), *rest) for names, shape, *rest in notes.get("leaves")}
    tree = _nest((names, StoredPath(names)) for names, stored in leaves.items() if stored.is_in_orbax)
    return ItemContents(leaves, tree, notes.get("unaudited"), notes.get("origin") or {})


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


def slots_of(outline: StateOutline) -> Slots:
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


def _store(leaf: Any, label: str) -> tuple[StoredLeaf, Any]:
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
        return StoredLeaf(leaf.shape, _name_of(leaf.dtype), kind), arrays.physical(leaf)
    if isinstance(leaf, bytes):
        return StoredLeaf((), "bytes", "literal", leaf.hex()), None
    if isinstance(leaf, str) or (isinstance(leaf, int) and not -(2**63) <= leaf < 2**63):
        return StoredLeaf((), "str" if isinstance(leaf, str) else "int", "literal", leaf), None
    if isinstance(leaf, np.ma.MaskedArray | np.matrix):
        raise TypeError(
            f"{label} is a {type(leaf).__name__}, which would come back as a plain array. Convert it first."
        )
    host = np.asarray(leaf)
    if not _is_storable(host.dtype):
        raise TypeError(f"{label} has the dtype {host.dtype}, which a checkpoint cannot hold.")
    kind = "numpy" if isinstance(leaf, np.ndarray) else "scalar" if isinstance(leaf, np.generic) else "python"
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
        leaves[names] = StoredLeaf(tuple(getattr(metadata, "shape", None) or ()), str(dtype or "str"), "unknown")
        return StoredPath(names)

    tree = jax.tree.map_with_path(note, ocp.PyTreeCheckpointHandler().metadata(item).tree)
    return ItemContents(leaves, tree)


def dump_user_json(value: Any, name: str) -> str:
    """Raises `TypeError` for what would not come back."""
    try:
        return json.dumps(_to_tagged(value, name, 0))
    except ValueError as error:
        raise TypeError(f"`{name}` must be JSON, but {error}.") from None


def load_user_json(text: str) -> Any:
    return json.loads(text, object_hook=_from_tagged)


def _to_tagged(value: Any, label: str, depth: int) -> Any:
    if depth > _MAX_JSON_DEPTH:
        raise ValueError(f"it holds itself, or is nested more than {_MAX_JSON_DEPTH} deep")
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        if value.ndim or not (value.dtype.kind in "bU" or jax.dtypes.issubdtype(value.dtype, np.number)):
            raise ValueError(f"{label} is an array of {value.dtype}{list(value.shape)}. Arrays belong in the state")
        value = value.item()
    if value is None or (isinstance(value, str | int | float) and not isinstance(value, enum.Enum)):
        return value
    if type(value) in (list, tuple):
        items = [_to_tagged(item, f"{label}[{index}]", depth + 1) for index, item in enumerate(value)]
        return items if type(value) is list else {_TUPLE: items}
    if isinstance(value, Mapping):
        pairs = [
            [_to_tagged(key, f"a key of {label}", depth + 1), _to_tagged(item, f"{label}[{key!r}]", depth + 1)]
            for key, item in value.items()
        ]
        has_plain_keys = all(isinstance(key, str) and key not in (_TUPLE, _ITEMS) for key, _ in pairs)
        return dict(pairs) if has_plain_keys else {_ITEMS: pairs}
    raise ValueError(f"{label} is a {type(value).__name__}, which would not come back as one. Convert it first")


def _from_tagged(entries: dict[str, Any]) -> Any:
    if _TUPLE in entries:
        return tuple(entries[_TUPLE])
    return dict(entries[_ITEMS]) if _ITEMS in entries else entries


def widen_for_storage(value: Any) -> Any:
    if not isinstance(value, jax.Array | np.ndarray):
        return value
    return _cast(value, orbax_arrays.stored_as(value.dtype))


def narrow_as_saved(value: Any, dtype_name: str) -> Any:
    """The inverse of `storable`, for a value that was read."""
    if not isinstance(value, jax.Array | np.ndarray):
        return value
    dtype = _widened_dtype(dtype_name)
    return value if dtype is None else _cast(value, dtype)


@functools.cache
def _widened_dtype(name: str) -> np.dtype[Any] | None:
    if name not in np.sctypeDict:  # Such as a key's.
        return None
    dtype = np.dtype(name)
    return None if orbax_arrays.stored_as(dtype) == dtype else dtype


def _cast(value: Any, dtype: Any) -> Any:
    if value.dtype == dtype:
        return value
    if isinstance(value, np.ndarray):
        return value.astype(dtype)
    on_devices = in_memory(value.sharding, None)
    with without_mesh():
        cast = _caster(dtype, on_devices)(jax.device_put(value, on_devices))
        return jax.device_put(cast, value.sharding)


@functools.lru_cache(maxsize=64)
def _caster(dtype: Any, sharding: Any) -> Any:
    return safe_compile.safe_jit(lambda array: array.astype(dtype), out_shardings=sharding)
