"""Mappings that JAX does not know, such as a tokenizer's output, as arguments of a step."""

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
    """A hashable mapping is a static value instead, as a frozen configuration is."""
    return isinstance(value, Mapping) and not is_hashable(value)


def as_pytree(tree: Any) -> Any:
    """`tree`, with `Entries` in the place of each such mapping."""
    return jax.tree.map(lambda leaf: as_pytree(Entries(leaf)) if holds_data(leaf) else leaf, tree)


def flatten(mapping: Mapping[Any, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    keys = tuple(mapping)
    return tuple([mapping[key] for key in keys]), keys


def unflatten(keys: tuple[Any, ...], values: Any) -> Entries:
    return Entries(zip(keys, values, strict=True))


def _flatten_with_keys(entries: Entries) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    return [(jax.tree_util.DictKey(key), value) for key, value in entries.items()], tuple(entries)


jax.tree_util.register_pytree_with_keys(Entries, _flatten_with_keys, unflatten, flatten)
