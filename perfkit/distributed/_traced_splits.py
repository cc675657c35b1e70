"""How the arguments of the step that is being traced are split, which tracers on Auto axes do not show."""

import contextlib
import contextvars
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from perfkit.distributed import _shardings

Axes = tuple[str, ...]


class _Splits(NamedTuple):
    by_rows: Mapping[int, Axes]  # What splits the rows of each batch, by their number.
    state: frozenset[str]  # What splits any other argument.


_current: contextvars.ContextVar[_Splits | None] = contextvars.ContextVar("traced splits", default=None)
_lanes: contextvars.ContextVar[Axes] = contextvars.ContextVar("lanes", default=())


@contextlib.contextmanager
def knowing_splits(batches: Iterable[tuple[tuple[int, ...], Any]], state: Iterable[Any]) -> Iterator[None]:
    """`batches` are shapes with their shardings, and `state` the shardings of the other arguments."""
    by_rows = {}
    for shape, sharding in batches:
        entries = _entries(sharding)
        if shape and entries and entries[0]:
            by_rows[shape[0]] = entries[0]
    state_axes = frozenset(axis for sharding in state for entry in _entries(sharding) for axis in entry)
    token = _current.set(_Splits(by_rows, state_axes))
    try:
        yield
    finally:
        _current.reset(token)


def mesh_of(array: Any) -> Any:
    """The abstract mesh that a traced array is on. It is empty if the trace knows none."""
    mesh = jax.typeof(array).sharding.mesh
    return jax.sharding.get_abstract_mesh() if mesh.empty else mesh


def traced_row_axes(array: Any) -> Axes:
    """The axes that split its rows: by its type, or as the step's batch is split, or else the mesh's first."""
    mesh = mesh_of(array)
    typed = _shardings.axes_of(jax.typeof(array).sharding.spec.partitions[0])
    if typed or not mesh.auto_axes:
        return typed
    splits = _current.get()
    by_rows = splits.by_rows if splits else {}
    axes = by_rows.get(len(array)) or next(iter(by_rows.values()), mesh.axis_names[:1])
    return tuple(axis for axis in axes if axis in mesh.auto_axes and axis in free_axes(mesh))


def may_split_weights(weights: Sequence[Any], axes: Axes) -> bool:
    """False only if these traced weights are known to be whole along `axes`."""
    typed = {axis for weight in weights for entry in _entries(jax.typeof(weight).sharding) for axis in entry}
    splits = _current.get()
    if not typed.isdisjoint(axes):
        return True
    if all(set(axes) <= set(mesh_of(weight).explicit_axes) for weight in weights):
        return False
    return splits is None or not splits.state.isdisjoint(axes)


@contextlib.contextmanager
def in_lanes(axes: Axes) -> Iterator[None]:
    """For a trace that will be mapped over these axes, and so must split nothing over them."""
    token = _lanes.set(axes)
    try:
        yield
    finally:
        _lanes.reset(token)


def free_axes(mesh: Any) -> Axes:
    """Those over which the arrays of the running trace may be split."""
    return tuple(axis for axis in mesh.axis_names if axis not in (*mesh.manual_axes, *_lanes.get()))


def free_devices(mesh: Any) -> int:
    return math.prod(mesh.shape[axis] for axis in free_axes(mesh))


def _entries(sharding: Any) -> list[Axes]:
    if not isinstance(sharding, NamedSharding):
        return []
    return [_shardings.axes_of(entry) for entry in sharding.spec.partitions]
