"""How the arguments of the step that is being traced are split, which tracers on Auto axes do not show."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from perfkit.distributed import _shardings

Axes = tuple[str, ...]


class _Splits(NamedTuple):
    by_rows: Mapping[int, Axes]  # What splits the rows of each batch, by their number.
    state: frozenset[str]  # What splits any other argument.


_current: contextvars.ContextVar[_Splits | None] = contextvars.ContextVar("traced splits", default=None)


@contextlib.contextmanager
def knowing(batches: Iterable[tuple[tuple[int, ...], Any]], state: Iterable[Any]) -> Iterator[None]:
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


def row_axes(array: Any) -> Axes:
    """The axes that split its rows: by its type, or as the step's batch is split, or else the mesh's first."""
    mesh = mesh_of(array)
    typed = _shardings.axes_of(jax.typeof(array).sharding.spec.partitions[0])
    if typed or not mesh.auto_axes:
        return typed
    splits = _current.get()
    by_rows = splits.by_rows if splits else {}
    axes = by_rows.get(len(array)) or next(iter(by_rows.values()), mesh.axis_names[:1])
    return tuple(axis for axis in axes if axis in mesh.auto_axes)


def may_split_state(axes: Axes) -> bool:
    """False only if the step's weights are known to be whole along these axes."""
    splits = _current.get()
    return splits is None or not splits.state.isdisjoint(axes)


def _entries(sharding: Any) -> list[Axes]:
    if not isinstance(sharding, NamedSharding):
        return []
    return [_shardings.axes_of(entry) for entry in sharding.spec.partitions]
