"""The `state` item: nested dictionaries of arrays that plain Orbax reads, and notes on what they were.

The notes are the item's custom metadata, so the item is whole without the executables beside it.
"""

import json
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from perfkit._compat import arrays, orbax
from perfkit._compat.orbax import ocp
from perfkit.distributed import _transfer
from perfkit.errors import CheckpointError
from perfkit.state import _abstract, _paths
from perfkit.state._abstract import Template
from perfkit.state._graph import Slot, UnsupportedLeafError

FORMAT = 1
Names = tuple[str, ...]


@dataclass(frozen=True)
class Stored:
    """One leaf in a checkpoint."""

    shape: tuple[int, ...]
    dtype: str
    # "jax", "weak", "key", "numpy", "scalar" (NumPy's), "python", "literal", or "unknown" from plain Orbax.
    kind: str
    literal: Any = None  # For text and huge integers, which Orbax does not get.

    @property
    def is_in_orbax(self) -> bool:
        return self.kind != "literal" and 0 not in self.shape  # Orbax refuses empty arrays.


@dataclass(frozen=True)
class Contents:
    """What a `state` item holds."""

    leaves: dict[Names, Stored]
    tree: Any  # The structure that Orbax expects, with `Names` wrapped in `Name` for leaves.
    extra: Any = None
    unaudited: Mapping[str, Any] | None = None  # If it was saved before the audits ran, its `last_good_step`.


@dataclass(frozen=True)
class Name:
    parts: Names


def template_of(state: Any, *, is_ours: bool = False) -> Template:
    try:
        return _abstract.of_state(state, is_ours=is_ours)
    except UnsupportedLeafError as error:
        raise TypeError(
            f"state{_paths.text(error.path_in(state))} is a {type(error.leaf).__name__}, which a checkpoint cannot "
            "hold. Register its type as a pytree, or save what it takes to rebuild it as `extra`."
        ) from None


def slots_of(template: Template) -> dict[Names, tuple[str, int]]:
    """For each stored path, the path as Python and the position among the leaves."""
    slots: dict[Names, tuple[str, int]] = {}
    joined: dict[str, str] = {}
    for path, part in _paths.parts(template.graph):
        if type(part) is Slot:
            names, label = _paths.names(path) or ("value",), f"state{_paths.text(path)}"
            if (
                other := joined.setdefault(posixpath.normpath(f"{'.'.join(names)}/_"), label)
            ) != label or names in slots:
                raise ValueError(f"{other} and {label} would have the same name in Orbax. Rename one of them.")
            slots[names] = label, part.position
    return slots


class Prepared(NamedTuple):
    arguments: ocp.args.PyTreeSave
    outline: dict[str, str]  # Each leaf's type, by its label.
    local: dict[str, Any]  # The values that are no global arrays, of which Orbax stores one process's.


def prepare(state: Any, extra: str, metrics: str, *, has_peers: bool, unaudited: Mapping[str, Any] | None) -> Prepared:
    """`extra` and `metrics` are JSON."""
    template = template_of(state)
    notes, values, outline = [], {}, {}
    local: dict[str, Any] = {"extra": extra}
    for names, (label, position) in slots_of(template).items():
        stored, value = _store(template.leaves[position], label)
        notes.append([names, stored.shape, stored.dtype, stored.kind, stored.literal])
        if has_peers:
            is_local = _transfer.is_local(value)
            outline[label] = f"{'local' if is_local else 'global'} {stored.dtype}{list(stored.shape)}"
            if is_local:  # Orbax refuses a device array that one process holds alone.
                value = local[label] = np.array(value) if stored.kind != "literal" else stored.literal
        if stored.is_in_orbax:
            values[names] = value
    if not values:
        raise ValueError("The state holds no arrays or numbers, so there is nothing to save.")
    # As text, so that Orbax passes them through untouched.
    texts = {"leaves": json.dumps(notes), "extra": extra, "metrics": metrics}
    if unaudited is not None:
        texts["unaudited"] = json.dumps(unaudited)
    metadata = {"perfkit": {"format": FORMAT, **texts}}
    return Prepared(ocp.args.PyTreeSave(_nest(values.items()), custom_metadata=metadata), outline, local)


def to_json(value: Any, what: str) -> str:
    def convert(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic | jax.Array) and item.ndim == 0:
            return item.item()
        raise TypeError(f"it holds a {type(item).__name__}")

    try:
        return json.dumps(value, default=convert)
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"`{what}` must be JSON, but {error}. Arrays belong in the state.") from None


def _store(leaf: Any, label: str) -> tuple[Stored, Any]:
    if isinstance(leaf, jax.Ref):
        leaf = leaf[...]
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise TypeError(f"{label} is a {type(leaf).__name__}, which has no data to save.")
    if isinstance(leaf, jax.Array):
        if leaf.is_deleted():
            raise ValueError(f"{label} has been deleted. If a step took it as a donation, save what the step returned.")
        kind = "key" if arrays.is_key(leaf) else "weak" if leaf.weak_type else "jax"
        return Stored(leaf.shape, str(leaf.dtype), kind), arrays.physical(leaf)
    if isinstance(leaf, bytes):
        return Stored((), "bytes", "literal", leaf.hex()), None
    if isinstance(leaf, str) or (isinstance(leaf, int) and not -(2**63) <= leaf < 2**63):
        return Stored((), "str" if isinstance(leaf, str) else "int", "literal", leaf), None
    host = np.asarray(leaf)
    if not (host.dtype == bool or jax.dtypes.issubdtype(host.dtype, np.number)):
        raise TypeError(f"{label} has the dtype {host.dtype}, which a checkpoint cannot hold.")
    kind = "numpy" if isinstance(leaf, np.ndarray) else "scalar" if isinstance(leaf, np.generic) else "python"
    return Stored(host.shape, str(host.dtype), kind), host


def _nest(items: Iterable[tuple[Names, Any]]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for names, value in items:
        branch = tree
        for name in names[:-1]:
            branch = branch.setdefault(name, {})
        branch[names[-1]] = value
    return tree


def read_contents(item: Any) -> Contents:
    metadata = orbax.custom_metadata(item)
    notes = metadata.get("perfkit") if isinstance(metadata, Mapping) else None
    if notes is None:
        return _read_plain_contents(item)
    if notes["format"] > FORMAT:
        raise CheckpointError(f"{item} has format {notes['format']}, which needs a newer perfkit than this one.")
    leaves = {tuple(names): Stored(tuple(shape), *rest) for names, shape, *rest in json.loads(notes["leaves"])}
    tree = _nest((names, Name(names)) for names, stored in leaves.items() if stored.is_in_orbax)
    return Contents(leaves, tree, json.loads(notes["extra"]), json.loads(notes.get("unaudited", "null")))


def _read_plain_contents(item: Any) -> Contents:
    leaves = {}

    def note(path: _paths.Path, metadata: Any) -> Name:
        names = _paths.names(path)
        dtype = getattr(metadata, "dtype", None)
        leaves[names] = Stored(tuple(getattr(metadata, "shape", None) or ()), str(dtype or "str"), "unknown")
        return Name(names)

    tree = jax.tree.map_with_path(note, ocp.PyTreeCheckpointHandler().metadata(item).tree)
    return Contents(leaves, tree)
