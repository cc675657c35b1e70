"""Grids of hyperparameters, and the candidates in them.

Texts for values and code that are equal in every process, and on every version of Python and JAX.
"""

import argparse
import ast
import contextlib
import enum
import functools
import inspect
import itertools
import math
import random
import re
import sys
import textwrap
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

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
from perfkit.state import parameters_of

MAX_CANDIDATES = 2048

Config = Mapping[str, Any]
Grid = Mapping[str, Sequence[Any]]


class Candidate(NamedTuple):
    position: int  # In the grid, with the last name varying fastest. -1 if it is outside.
    config: Config
    label: str  # What records and tables call it.


class Field(NamedTuple):
    """What a search chooses from. The default is the reference, and can win only if it is an entrant."""

    default: Candidate
    entrants: Sequence[Candidate]
    preferred: Candidate | None = None  # An untuned call takes this vendor's kernel instead, if it compiles.

    def find(self, label: Any) -> Candidate | None:
        return next((entrant for entrant in self.entrants if entrant.label == label), None)


def candidate_of(config: Config, position: int = -1) -> Candidate:
    return Candidate(position, config, ", ".join(f"{name}={stable_text(config[name])}" for name in sorted(config)))


def parse_grid(hyperparams: Any) -> dict[str, Sequence[Any]]:
    if hyperparams is None:
        return {}
    if not isinstance(hyperparams, Mapping):
        raise ValueError(
            f"hyperparams must map names to candidates, such as {{'size': [64, 128]}}, not {hyperparams!r}."
        )
    grid: dict[str, Sequence[Any]] = {}
    for name, values in hyperparams.items():
        if not isinstance(name, str):
            raise ValueError(f"hyperparams has the key {name!r}, which is not the name of a keyword argument.")
        if isinstance(values, np.ndarray | jax.Array):
            values = values.tolist()
        if isinstance(values, set | frozenset):
            values = sorted(values, key=stable_text)
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            values = [values]
        grid[name] = values if isinstance(values, range) else bounded_tuple(f"hyperparams[{name!r}]", values)
        if not grid[name]:
            raise ValueError(f"hyperparams[{name!r}] has no candidates.")
    return grid


def bounded_tuple(name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    found = tuple(itertools.islice(values, MAX_CANDIDATES + 1))
    if len(found) > MAX_CANDIDATES:
        raise ValueError(f"{name} has more than {MAX_CANDIDATES:,} entries, which is the most that a search takes.")
    return found


def grid_defaults(fn: Callable[..., Any], grid: Grid) -> dict[str, Any]:
    """The function's own, or else each name's first candidate. Refuses names that it does not take."""
    found = {name: values[0] for name, values in grid.items()}
    if (parameters := parameters_of(fn)) is None:
        return found
    by_keyword = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    for name in grid:
        if name not in by_keyword and not takes_any:
            raise ValueError(
                f"hyperparams has {name!r}, but {function_name(fn)} takes {', '.join(by_keyword) or 'no names'}."
            )
        if name in by_keyword and by_keyword[name].default is not inspect.Parameter.empty:
            found[name] = by_keyword[name].default
    return found


def field_of(grid: Grid, default: Config, sample: int | None = None) -> Field:
    """Of the names in `grid`. A sample is the same in every process, and holds the default if the grid does."""
    size = math.prod(map(len, grid.values()))
    count = size if sample is None else min(sample, size)
    if count > MAX_CANDIDATES or size > sys.maxsize:
        raise ValueError(
            f"hyperparams has {size:,} combinations, and a search takes at most {MAX_CANDIDATES:,}. Use fewer, or "
            "sample them with autotune's sample_num."
        )
    reference = candidate_of({name: default[name] for name in grid}, _position(grid, default))
    positions = random.Random(0).sample(range(size), count)
    if positions and reference.position >= 0 and reference.position not in positions:
        positions[-1] = reference.position
    entrants: dict[str, Candidate] = {}
    for position in sorted(positions):
        entrant = candidate_of(_config_at(grid, position), position)
        if (twin := entrants.setdefault(entrant.label, entrant)) is not entrant and not _is_same(twin, entrant):
            label = f"{entrant.label} at {position}"
            entrants[label] = entrant._replace(label=label)
    return Field(reference, list(entrants.values()))


def _is_same(one: Candidate, other: Candidate) -> bool:
    """For two with one label, which objects that describe themselves poorly can have."""
    pairs = [(value, other.config[name]) for name, value in one.config.items()]
    return all(a is b or (isinstance(a, Hashable) and not isinstance(a, jax.Array) and a == b) for a, b in pairs)


def _config_at(grid: Grid, position: int) -> dict[str, Any]:
    config = {}
    for name, values in reversed(list(grid.items())):
        position, index = divmod(position, len(values))
        config[name] = values[index]
    return dict(reversed(config.items()))


def _position(grid: Grid, config: Config) -> int:
    position = 0
    for name, values in grid.items():
        if isinstance(values, range):
            index = values.index(config[name]) if type(config[name]) is int and config[name] in values else -1
        else:
            wanted = stable_text(config[name])
            index = next((n for n, value in enumerate(values) if stable_text(value) == wanted), -1)
        if index < 0:
            return -1
        position = position * len(values) + index
    return position


def config_to_json(config: Config) -> dict[str, str]:
    return {name: stable_text(value) for name, value in config.items()}


def config_from_json(texts: Mapping[str, str]) -> dict[str, Any]:
    """A value that is no Python literal comes back as its description."""

    def value(text: str) -> Any:
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError):
            return text

    return {name: value(text) for name, text in texts.items()}


_ADDRESS = re.compile(r"(?: at)? 0x[0-9a-f]+")
_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_MAX_DEPTH = 6
_MAX_FUNCTIONS = 200
_closures: dict[str, dict[str, int]] = {}


def stable_text(value: Any, depth: int = 0) -> str:
    def inner(part: Any) -> str:
        return stable_text(part, depth + 1)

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
        return str(
            sorted(f"{stable_text(key)} {part}" for key, held in kept.items() if (part := _setting(held, depth + 1)))
        )
    if isinstance(value, tuple):
        return str([_setting(part, depth + 1) for part in value])
    if origin_of_module(type(value).__module__) is CodeOrigin.USER and not isinstance(value, enum.Enum):
        members = attributes_of(value)
        return f"{type(value).__name__}{[(name, _setting(members[name], depth + 1)) for name in sorted(members)]}"
    is_plain = isinstance(value, (*_SCALARS, enum.Enum, np.dtype, types.SimpleNamespace, argparse.Namespace))
    return function_name(value) if callable(value) else stable_text(value) if is_plain else type(value).__name__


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
