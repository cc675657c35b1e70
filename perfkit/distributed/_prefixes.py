"""Spreading a pytree prefix of shardings or specs over the arrays of a graph, by name.

Names let one prefix serve every spelling: a module, its `nnx.State`, or a filtered Equinox model.
"""

import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import jax
from jax.experimental.layout import Format
from jax.sharding import PartitionSpec, Sharding

from perfkit._compat import nnx
from perfkit.state import KINDS, Alias, Call, Cell, KeyPath, Kind, Part, Slot, argument_of, path_names

SPECS = (PartitionSpec,)
SHARDING_ENTRIES = (PartitionSpec, Sharding, Format)


def _is_entry(value: Any) -> bool:
    is_variable = KINDS[type(value)] is Kind.VARIABLE
    return value is None or isinstance(value, SHARDING_ENTRIES) or is_variable or nnx.is_state_sharding(value)


def prefix_entries(prefix: Any) -> dict[tuple[str, ...], Any]:
    return {
        path_names(path): nnx.get_value(entry) if KINDS[type(entry)] is Kind.VARIABLE else entry
        for path, entry in jax.tree.leaves_with_path(prefix, _is_entry)
    }


def spread_prefix(
    prefix: Any,
    parts: Iterable[tuple[KeyPath, Part]],
    kinds: tuple[type, ...],
    option: str,
    label: Callable[[KeyPath], str],
) -> Iterator[tuple[KeyPath, int, Any]]:
    """The path, position and entry of each slot. An entry is None, or one of `kinds`."""
    table = prefix_entries(prefix)
    unused = {names for names, entry in table.items() if entry is not None}
    cell: tuple[KeyPath, Cell] | None = None
    for path, part in parts:
        names = path_names(path)
        unused.discard(names)
        if isinstance(part, Alias):
            unused = {other for other in unused if other[: len(names)] != names}
        elif isinstance(part, Cell):
            cell = path, part
        elif type(part) is Slot:
            depth = next((n for n in range(len(names) + 1) if names[:n] in table), None)
            if depth is None:
                raise ValueError(f"{option} has no entry for {label(path)}. Give it the same structure, or a prefix.")
            entry = table[names[:depth]]
            if nnx.is_state_sharding(entry):
                holder = cell[1] if cell and path[: len(cell[0])] == cell[0] else None
                variable = holder and nnx.empty_variable(holder.cls, dict(holder.metadata.value))
                entry = entry.map_prefix(tuple(int(n) if n.isdecimal() else n for n in names[depth:]), variable)
            if entry is not None and not isinstance(entry, kinds):
                allowed = "PartitionSpec or Sharding" if Sharding in kinds else "PartitionSpec"
                raise TypeError(f"{option} gives {label(path)} {entry!r}, which is not a {allowed}.")
            yield path, part.position, entry
    if unused:
        raise ValueError(f"{option} has an entry at {'/'.join(min(unused))}, where {label(())} has nothing.")


def spread_over_arguments(
    prefix: Any, call: Call, static: Container[int | str], kinds: tuple[type, ...], option: str
) -> Iterator[tuple[KeyPath, int, Any]]:
    """`spread` for a call. A sequence has an entry for each argument, or, as in JAX, for each that is not `static`."""
    keys = call.positional_keys()
    if type(prefix) not in (tuple, list):
        by_key = dict.fromkeys(keys, prefix)
    else:
        keys = keys if len(prefix) == len(keys) else [key for key in keys if key not in static]
        if len(prefix) != len(keys):
            raise ValueError(f"{option} has {len(prefix)} entries, but the call has {len(keys)} arguments.")
        by_key = dict(zip(keys, prefix, strict=True))
    for start, found in itertools.groupby(call.parts, lambda found: found[0][:2]):
        if len(start) == 2:
            parts = [(path[2:], part) for path, part in found]
            label = functools.partial(_label_within, call, start)
            for path, position, entry in spread_prefix(by_key.get(argument_of(start)), parts, kinds, option, label):
                yield (*start, *path), position, entry


def _label_within(call: Call, start: KeyPath, path: KeyPath) -> str:
    return call.label((*start, *path))
