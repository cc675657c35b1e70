"""Texts for values and code that are equal in every process, and on every version of Python and JAX."""

import argparse
import ast
import contextlib
import enum
import functools
import inspect
import re
import textwrap
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from perfkit._compat import arrays
from perfkit._text import hash_text
from perfkit.fingerprint import (
    CodeOrigin,
    Read,
    attributes_of,
    bytecode_digest,
    captured_by,
    cell_contents,
    hash_array,
    origin_of_code,
    origin_of_module,
    package_of,
    summarize_bytecode,
    why_unreadable,
)

_ADDRESS = re.compile(r"(?: at)? 0x[0-9a-f]+")
_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_MAX_DEPTH = 6
_MAX_FUNCTIONS = 200
_closures: dict[str, dict[str, int]] = {}


def text(value: Any, depth: int = 0) -> str:
    def inner(part: Any) -> str:
        return text(part, depth + 1)

    if type(value) in _SCALARS:
        return repr(value)
    if depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.generic):
        return repr(value.item())
    if type(value) in (tuple, list):
        parts = ", ".join(map(inner, value))
        return f"[{parts}]" if type(value) is list else f"({parts}{',' * (len(value) == 1)})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(inner, value)))}}}"
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{inner(key)}: {inner(held)}' for key, held in value.items()))}}}"
    if isinstance(value, np.ndarray | jax.Array) and not why_unreadable(value):
        return f"array#{hash_array(value)[:8]}"
    if isinstance(value, functools.partial):
        return f"partial({inner(value.func)}, {inner(value.args)}, {inner(value.keywords)})"
    if isinstance(value, types.FunctionType) and _is_users(value):
        return f"{value.__name__}#{code_digest(value)[:8]}"
    if isinstance(name := getattr(value, "__qualname__", None), str):
        held = captured_by(value)[2:] if isinstance(value, types.FunctionType) and "<locals>" in name else ()
        return f"{package_of(getattr(value, '__module__', None) or '')}.{name}{inner(held) if held else ''}"
    if type(value).__repr__ is object.__repr__:
        return f"{type(value).__qualname__}({inner(getattr(value, '__dict__', {}))})"
    return _ADDRESS.sub("", repr(value))


def function_name(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return name if isinstance(name := getattr(fn, "__name__", None), str) else type(fn).__name__


def function_identity(fn: Any) -> str:
    """`code_digest`, but equal on all ranks. A closure may hold the rank, so there closures are numbered instead."""
    digest = code_digest(fn)
    if not jax.distributed.is_initialized() or (bare := code_digest(fn, with_constants=False)) == digest:
        return digest
    numbers = _closures.setdefault(bare, {})
    return hash_text(f"{bare} {numbers.setdefault(digest, len(numbers))}")


def code_digest(fn: Any, *, with_constants: bool = True) -> str:
    """Of `fn`, of the user's functions that it names, and of the settings in their closures."""
    parts, pending, seen = [], [fn], set[int]()
    while pending and len(seen) < _MAX_FUNCTIONS:
        value = pending.pop()
        if not callable(value):
            parts += [_setting(value)] * with_constants
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, types.FunctionType) and _is_users(value):
                parts.append(_source(value.__code__))
                pending += _named_by(value, value.__code__)
            elif isinstance(value, functools.partial):
                parts += value.keywords
                pending += [value.func, *value.args, *value.keywords.values()]
            elif isinstance(value, types.MethodType):
                parts += [_setting(value.__self__)] * with_constants
                pending.append(value.__func__)
            elif (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
                pending.append(wrapped)
            else:
                parts += [function_name(value), *[_setting(value)] * with_constants]
                pending += [inspect.getattr_static(type(value), "__call__")] if value is fn else []
    return hash_text("\0".join(parts))


def _setting(value: Any, depth: int = 0) -> str:
    """Like `text`, without what changes as a program runs: the contents of arrays, lists and sets, and counts."""
    if isinstance(value, arrays.ARRAY_TYPES):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, list | set | types.ModuleType) or depth > _MAX_DEPTH:
        return ""
    if isinstance(value, Mapping):
        kept = {key: held for key, held in value.items() if type(held) is not int}
        return str(sorted(f"{text(key)} {part}" for key, held in kept.items() if (part := _setting(held, depth + 1))))
    if isinstance(value, tuple):
        return str([_setting(part, depth + 1) for part in value])
    if origin_of_module(type(value).__module__) is CodeOrigin.USER and not isinstance(value, enum.Enum):
        members = attributes_of(value)
        return f"{type(value).__name__}{[(name, _setting(members[name], depth + 1)) for name in sorted(members)]}"
    is_plain = isinstance(value, (*_SCALARS, enum.Enum, np.dtype, types.SimpleNamespace, argparse.Namespace))
    return function_name(value) if callable(value) else text(value) if is_plain else type(value).__name__


def _is_users(function: types.FunctionType) -> bool:
    return origin_of_code(function.__globals__, function.__code__) is CodeOrigin.USER


def _named_by(function: types.FunctionType, code: types.CodeType) -> list[Any]:
    """Sorted by name, since the order of the bytecode differs between versions of Python."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    found = {}
    for read in _reads(code):
        if read.is_global or read.name in cells:
            value = function.__globals__.get(read.name) if read.is_global else cell_contents(cells[read.name])
            path = read.name
            for step in read.steps:
                if step.is_attribute and isinstance(value, types.ModuleType):
                    is_users = origin_of_module(value.__name__) is CodeOrigin.USER
                    value, path = vars(value).get(step.key) if is_users else None, f"{path}{step}"
            found[path] = value if callable(value) or not read.is_global else None
    return [found[path] for path in sorted(found) if found[path] is not None]


def _reads(code: types.CodeType) -> Iterator[Read]:
    yield from summarize_bytecode(code).reads
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _reads(constant)


def _source(code: types.CodeType) -> str:
    """Without comments, or decorators, where the candidates are listed. Bytecode serves if there is no source."""
    with contextlib.suppress(OSError, SyntaxError, IndexError):
        node = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            node.decorator_list = []
            return ast.unparse(node)
    return bytecode_digest(code)
