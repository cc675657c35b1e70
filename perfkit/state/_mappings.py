"""Mappings that JAX does not know, such as a tokenizer's output, as arguments of a step.

Such a mapping is flattened as its entries, and the step receives them as an `Entries`, which is a pytree.
"""

from collections.abc import Mapping
from typing import Any

import jax

from perfkit.state._kinds import is_hashable


class Entries(dict[Any, Any]):
    """What a step receives in the place of such a mapping: its entries, in their order, and also as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(
                f"A mapping whose type is no pytree reaches a compiled step as its entries alone, and {name!r} is "
                "not among them. To keep its methods and attributes, register its type as a pytree."
            )
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def holds_data(value: Any) -> bool:
    """Whether `value` is a mapping of data. A hashable one is a static value instead, as a frozen configuration is."""
    return isinstance(value, Mapping) and not is_hashable(value)


def as_pytree(tree: Any) -> Any:
    """`tree`, with `Entries` in the place of each mapping that holds data and is no pytree."""
    return jax.tree.map(_opened, tree)


def _opened(leaf: Any) -> Any:
    if holds_data(leaf):
        return as_pytree(Entries(leaf))
    return leaf


def flatten(mapping: Mapping[Any, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The values and the keys of a mapping, in its own order."""
    keys = tuple(mapping)
    return tuple([mapping[key] for key in keys]), keys


def unflatten(keys: tuple[Any, ...], values: Any) -> Entries:
    """The `Entries` with these keys and values."""
    return Entries(zip(keys, values, strict=True))


def _flatten_with_keys(entries: Entries) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    return [(jax.tree_util.DictKey(key), value) for key, value in entries.items()], tuple(entries)


jax.tree_util.register_pytree_with_keys(Entries, _flatten_with_keys, unflatten, flatten)
