"""Users' values as JSON with tags, so that they come back as they were.

`extra` and `metrics` may have tuples, and keys that are not strings. A position in the data may also have bytes and
arrays, as the states of loaders and random generators do.
"""

import base64
import enum
import json
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from perfkit._compat import arrays

_MAX_DEPTH = 100
_TUPLE = "__tuple__"
_ITEMS = "__items__"
_BINARY = "__binary__"


def dump_user_json(value: Any, name: str) -> str:
    """Encode `extra` or `metrics`, as `name` says. Raises `TypeError` for what would not come back."""
    try:
        return json.dumps(_to_tagged(value, name, 0, takes_binary=False))
    except ValueError as error:
        raise TypeError(f"`{name}` must be JSON, but {error}.") from None


def load_user_json(text: str) -> Any:
    """Decode the text from `dump_user_json`."""
    return json.loads(text, object_hook=_from_tagged)


def dump_place(place: Any, label: str) -> str:
    """Encode a position in the data. Raises `TypeError` for what would not come back."""
    try:
        return json.dumps(_to_tagged(place, "its state", 0, takes_binary=True))
    except ValueError as error:
        raise TypeError(f"The position of {label} cannot be saved: {error}.") from None


def load_place(text: str) -> Any:
    """Decode the text from `dump_place`."""

    def untagged(entries: dict[str, Any]) -> Any:
        if _BINARY in entries:
            return _from_binary(*entries[_BINARY])
        return _from_tagged(entries)

    return json.loads(text, object_hook=untagged)


def _to_tagged(value: Any, label: str, depth: int, *, takes_binary: bool) -> Any:
    def part(item: Any, name: str) -> Any:
        return _to_tagged(item, name, depth + 1, takes_binary=takes_binary)

    if depth > _MAX_DEPTH:
        raise ValueError(f"it holds itself, or is nested more than {_MAX_DEPTH} deep")
    if takes_binary and _binary_kind(value) is not None:
        return {_BINARY: _to_binary(value, label)}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        if value.ndim or not (value.dtype.kind in "bU" or jax.dtypes.issubdtype(value.dtype, np.number)):
            raise ValueError(f"{label} is an array of {value.dtype}{list(value.shape)}. Arrays belong in the state")
        value = value.item()
    if value is None or (isinstance(value, str | int | float) and not isinstance(value, enum.Enum)):
        return value
    if type(value) in (list, tuple):
        items = [part(item, f"{label}[{index}]") for index, item in enumerate(value)]
        if type(value) is tuple:
            return {_TUPLE: items}
        return items
    if isinstance(value, Mapping):
        pairs = [[part(key, f"a key of {label}"), part(item, f"{label}[{key!r}]")] for key, item in value.items()]
        if all(isinstance(key, str) and key not in (_TUPLE, _ITEMS, _BINARY) for key, _ in pairs):
            return dict(pairs)
        return {_ITEMS: pairs}
    raise ValueError(f"{label} is a {type(value).__name__}, which would not come back as one. Convert it first")


def _from_tagged(entries: dict[str, Any]) -> Any:
    if _TUPLE in entries:
        return tuple(entries[_TUPLE])
    if _ITEMS in entries:
        return dict(entries[_ITEMS])
    return entries


def _binary_kind(value: Any) -> str | None:
    if type(value) is bytes:
        return "bytes"
    if type(value) is np.ndarray:
        return "numpy"
    if isinstance(value, jax.Array) and arrays.is_key(value):
        return f"key {jax.random.key_impl(value)}"
    if isinstance(value, jax.Array):
        return "jax"
    if "torch" in sys.modules and type(value) is sys.modules["torch"].Tensor:  # PyTorch's loaders keep their seeds so.
        return "torch"
    return None


def _to_binary(value: Any, label: str) -> list[Any]:
    kind = _binary_kind(value)
    if kind == "bytes":
        value = np.frombuffer(value, np.uint8)
    array = np.asarray(arrays.physical(value))
    dtype = str(array.dtype)
    if array.dtype.hasobject or array.dtype.names:
        raise ValueError(f"{label} is an array of {dtype}, which would not come back as one. Convert it first")
    return [kind, dtype, array.shape, base64.b64encode(array.tobytes()).decode()]


def _from_binary(kind: str, dtype: str, shape: list[int], text: str) -> Any:
    data = base64.b64decode(text)
    if kind == "bytes":
        return data
    array = np.frombuffer(data, dtype).reshape(shape).copy()  # NumPy makes no objects of bytes.
    if kind == "numpy":
        return array
    if kind == "torch":
        return sys.modules["torch"].from_numpy(array)
    if kind == "jax":
        return jax.device_put(array)
    return jax.random.wrap_key_data(jax.device_put(array), impl=kind.removeprefix("key "))
