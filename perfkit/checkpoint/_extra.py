"""`extra` and `metrics` as JSON that gives back what was saved, tuples and keys that are no strings included."""

import enum
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

MAX_DEPTH = 100
_TUPLE = "__tuple__"
_ITEMS = "__items__"


def dumps(value: Any, name: str) -> str:
    """Raises `TypeError` for what would not come back."""
    try:
        return json.dumps(_encode(value, name, 0))
    except ValueError as error:
        raise TypeError(f"`{name}` must be JSON, but {error}.") from None


def loads(text: str) -> Any:
    return json.loads(text, object_hook=_decode)


def _encode(value: Any, label: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it holds itself, or is nested more than {MAX_DEPTH} deep")
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        if value.ndim or not (value.dtype.kind in "bU" or jax.dtypes.issubdtype(value.dtype, np.number)):
            raise ValueError(f"{label} is an array of {value.dtype}{list(value.shape)}. Arrays belong in the state")
        value = value.item()
    if value is None or (isinstance(value, str | int | float) and not isinstance(value, enum.Enum)):
        return value
    if type(value) in (list, tuple):
        items = [_encode(item, f"{label}[{index}]", depth + 1) for index, item in enumerate(value)]
        return items if type(value) is list else {_TUPLE: items}
    if isinstance(value, Mapping):
        pairs = [
            [_encode(key, f"a key of {label}", depth + 1), _encode(item, f"{label}[{key!r}]", depth + 1)]
            for key, item in value.items()
        ]
        has_plain_keys = all(isinstance(key, str) and key not in (_TUPLE, _ITEMS) for key, _ in pairs)
        return dict(pairs) if has_plain_keys else {_ITEMS: pairs}
    raise ValueError(f"{label} is a {type(value).__name__}, which would not come back as one. Convert it first")


def _decode(entries: dict[str, Any]) -> Any:
    if _TUPLE in entries:
        return tuple(entries[_TUPLE])
    return dict(entries[_ITEMS]) if _ITEMS in entries else entries
