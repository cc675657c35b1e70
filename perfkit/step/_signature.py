"""What is passed, described exactly and in words, so that it serves as a key and as an explanation."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from perfkit._compat import nnx
from perfkit._text import hash_text
from perfkit.compiler import Spec
from perfkit.state import Alias, Call, Cell, Level, Object, Slot, Static

_MAX_TEXT = 120
_MAX_DEPTH = 8
_LITERALS = (type(None), bool, int, float, complex, str, bytes)
_BUILTIN_CONTAINERS = (tuple, list, dict, type(None))


def describe_signature(call: Call, specs: Sequence[Spec]) -> tuple[dict[str, str], dict[str, Any]]:
    """The signature by argument path, and the values that text cannot pin down, for the fingerprint."""
    signature: dict[str, str] = {}
    roots: dict[str, Any] = {}
    for path, part in call.parts:
        if path and nnx.is_bookkeeping(getattr(path[-1], "name", "")):
            continue
        label = call.label(path)
        others: list[Any] = []
        if isinstance(part, Slot):
            text = str(specs[part.position])
        elif isinstance(part, Static):
            text = _text(part.value, others)
        elif isinstance(part, Alias):
            text = f"the same object as {call.label(part.path)}"
        else:
            text = part.cls.__name__ + _details(part, others)
            if part.cls not in _BUILTIN_CONTAINERS:
                others.append(part.cls)
        if len(text) > _MAX_TEXT and not isinstance(part, Slot):
            text = f"{text[: _MAX_TEXT - 40]}... ({hash_text(text)})"
        if label in signature:
            text = f"{signature[label]} {text}"
        signature[label] = text
        if others:
            roots.setdefault(label, []).extend(others)
    return signature, roots


def _details(part: Level | Cell | Object, others: list[Any]) -> str:
    if isinstance(part, Level):
        if part.data is None:
            return f" of {part.size}"
        return f" of {part.size} {_text(part.data, others)}"
    if isinstance(part, Cell):
        unusual = nnx.unusual_metadata(part.metadata.value)
        return _text(unusual, others) if unusual else ""
    statics = {name: node.value for name, node in part.attributes if isinstance(node, Static)}
    return "".join(f" ({note})" for note in nnx.unusual_bookkeeping(statics))


def _text(value: Any, others: list[Any], depth: int = _MAX_DEPTH) -> str:
    """A static value in words. Any part that they do not pin down is added to `others`."""
    cls = type(value)
    if cls in _LITERALS:
        return repr(value)
    if depth and cls in (tuple, list):
        items = ", ".join([_text(item, others, depth - 1) for item in value])
        return f"({items})" if cls is tuple else f"[{items}]"
    if depth and cls is dict:
        pairs = [f"{_text(key, others, depth - 1)}: {_text(item, others, depth - 1)}" for key, item in value.items()]
        return f"{{{', '.join(pairs)}}}"
    others.append(value)
    if isinstance(value, enum.Enum | np.dtype):
        return f"<{cls.__name__} {value.name}>"
    if callable(value) and isinstance(getattr(value, "__name__", None), str):
        return f"<{value.__name__}>"
    return f"<{cls.__name__}>"
