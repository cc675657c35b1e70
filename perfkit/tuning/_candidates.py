"""Candidates: the grid of hyperparameters that a search chooses from, and their names.

`parse_grid` checks what the user gave, and `field_of` expands it into the `Field` of one search. Records refer to a
candidate by its label and to a function by a digest of its code. So the second half of this file makes texts for
values and code that are equal in every process, and on every version of Python and JAX.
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

_ADDRESS = re.compile(r"(?: at)? 0x[0-9a-f]+")
_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_MAX_DEPTH = 6
_MAX_FUNCTIONS = 200
# For each digest of code alone, the number of each digest of that code with its closure.
_closure_numbers: dict[str, dict[str, int]] = {}


class Candidate(NamedTuple):
    """One config in a search."""

    position: int  # In the grid, with the last name varying fastest. -1 if it is outside.
    config: Config
    label: str  # What records and tables call it.


class Field(NamedTuple):
    """The candidates of one search. The default is the reference, and can win only if it is an entrant."""

    default: Candidate
    entrants: Sequence[Candidate]
    preferred: Candidate | None = None  # An untuned call takes this vendor's kernel instead, if it compiles.

    def find(self, label: Any) -> Candidate | None:
        """The entrant with this label, or None."""
        return next((entrant for entrant in self.entrants if entrant.label == label), None)


def candidate_of(config: Config, position: int = -1) -> Candidate:
    """The candidate for `config`, with a label such as `"rows=8, unroll=True"`."""
    label = ", ".join(f"{name}={stable_text(config[name])}" for name in sorted(config))
    return Candidate(position, config, label)


def parse_grid(hyperparams: Any) -> dict[str, Sequence[Any]]:
    """Check the user's `hyperparams`, and return the candidate values by name."""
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
        if not isinstance(values, range):  # A range may be huge, and is only ever sampled.
            values = bounded_tuple(f"hyperparams[{name!r}]", values)
        grid[name] = values
        if not grid[name]:
            raise ValueError(f"hyperparams[{name!r}] has no candidates.")
    return grid


def bounded_tuple(name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    """`tuple(values)`, but a `ValueError` if a search cannot take that many. `values` may be endless."""
    found = tuple(itertools.islice(values, MAX_CANDIDATES + 1))
    if len(found) > MAX_CANDIDATES:
        raise ValueError(f"{name} has more than {MAX_CANDIDATES:,} entries, which is the most that a search takes.")
    return found


def grid_defaults(fn: Callable[..., Any], grid: Grid) -> dict[str, Any]:
    """The default for each name: the function's own, or else the first candidate.

    Raises `ValueError` for a name that `fn` does not take.
    """
    found = {name: values[0] for name, values in grid.items()}
    parameters = parameters_of(fn)
    if parameters is None:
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
    """Expand `grid` into its candidates, or into `sample` of them.

    A sample is the same in every process, and holds the default if the grid does.
    """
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
        twin = entrants.setdefault(entrant.label, entrant)
        if twin is not entrant and not _is_same(twin, entrant):
            label = f"{entrant.label} at {position}"
            entrants[label] = entrant._replace(label=label)
    return Field(reference, list(entrants.values()))


def _is_same(one: Candidate, other: Candidate) -> bool:
    """Whether two candidates with one label are equal. Objects with a poor `repr` can share a label."""

    def is_equal(a: Any, b: Any) -> bool:
        return a is b or (isinstance(a, Hashable) and not isinstance(a, jax.Array) and a == b)

    return all(is_equal(value, other.config[name]) for name, value in one.config.items())


def _config_at(grid: Grid, position: int) -> dict[str, Any]:
    config = {}
    for name, values in reversed(list(grid.items())):
        position, index = divmod(position, len(values))
        config[name] = values[index]
    return dict(reversed(config.items()))


def _position(grid: Grid, config: Config) -> int:
    position = 0
    for name, values in grid.items():
        index = _index_of(config[name], values)
        if index < 0:
            return -1
        position = position * len(values) + index
    return position


def _index_of(value: Any, values: Sequence[Any]) -> int:
    if isinstance(values, range):
        if type(value) is int and value in values:
            return values.index(value)
        return -1
    wanted = stable_text(value)
    return next((n for n, other in enumerate(values) if stable_text(other) == wanted), -1)


def config_to_json(config: Config) -> dict[str, str]:
    """A config as it is stored, with each value as its `stable_text`."""
    return {name: stable_text(value) for name, value in config.items()}


def config_from_json(texts: Mapping[str, str]) -> dict[str, Any]:
    """Read what `config_to_json` gave. A value that is no Python literal stays its text."""

    def value(text: str) -> Any:
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError):
            return text

    return {name: value(text) for name, text in texts.items()}


def stable_text(value: Any, depth: int = 0) -> str:
    """Like `repr`, but equal in every process: without addresses, and with sets and mappings sorted."""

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
        if type(value) is list:
            return f"[{parts}]"
        if len(value) == 1:
            return f"({parts},)"
        return f"({parts})"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(inner, value))) + "}"
    if isinstance(value, Mapping):
        items = sorted(f"{inner(key)}: {inner(held)}" for key, held in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, np.ndarray | jax.Array) and not why_unreadable(value):
        return f"array#{hash_array(value)[:8]}"
    if isinstance(value, functools.partial):
        return f"partial({inner(value.func)}, {inner(value.args)}, {inner(value.keywords)})"
    if isinstance(value, types.FunctionType) and _is_users(value):
        return f"{value.__name__}#{code_digest(value)[:8]}"
    name = getattr(value, "__qualname__", None)
    if isinstance(name, str):
        closure = ""
        if isinstance(value, types.FunctionType) and "<locals>" in name:
            captured = captured_by(value)[2:]  # The closure's values, which follow the two kinds of defaults.
            if captured:
                closure = inner(captured)
        package = package_of(getattr(value, "__module__", None) or "")
        return f"{package}.{name}{closure}"
    if type(value).__repr__ is object.__repr__:
        return f"{type(value).__qualname__}({inner(getattr(value, '__dict__', {}))})"
    return _ADDRESS.sub("", repr(value))


def function_name(fn: Any) -> str:
    """The name to show for a callable: that of a partial's function, or of an instance's class."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__name__", None)
    if isinstance(name, str):
        return name
    return type(fn).__name__


def function_identity(fn: Any) -> str:
    """A digest of `fn` that is equal on all ranks.

    In one process it is `code_digest`. In a job a closure may hold the rank, so closures are numbered instead.
    """
    digest = code_digest(fn)
    if not jax.distributed.is_initialized():
        return digest
    code_only = code_digest(fn, with_constants=False)
    if code_only == digest:
        return digest
    numbers = _closure_numbers.setdefault(code_only, {})
    number = numbers.setdefault(digest, len(numbers))
    return hash_text(f"{code_only} {number}")


def code_digest(fn: Any, *, with_constants: bool = True) -> str:
    """A digest of the source of `fn` and of the user's functions that it names.

    `with_constants` adds the settings in their closures.
    """
    parts: list[str] = []
    pending = [fn]
    seen: set[int] = set()

    def add_setting(value: Any) -> None:
        if with_constants:
            parts.append(_setting(value))

    while pending and len(seen) < _MAX_FUNCTIONS:
        value = pending.pop()
        if not callable(value):
            add_setting(value)
            continue
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, types.FunctionType) and _is_users(value):
            parts.append(_source(value.__code__))
            pending += _named_by(value, value.__code__)
        elif isinstance(value, functools.partial):
            parts.extend(value.keywords)
            pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, types.MethodType):
            add_setting(value.__self__)
            pending.append(value.__func__)
        else:
            wrapped = inspect.getattr_static(value, "__wrapped__", None)
            if wrapped is not None:
                pending.append(wrapped)
                continue
            parts.append(function_name(value))
            add_setting(value)
            if value is fn:
                pending.append(inspect.getattr_static(type(value), "__call__"))
    return hash_text("\0".join(parts))


def _setting(value: Any, depth: int = 0) -> str:
    """Like `stable_text`, without what changes as a program runs.

    That is the contents of arrays, lists and sets, and the integers in dictionaries, which are often counts.
    """
    if isinstance(value, arrays.ARRAY_TYPES):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, list | set | types.ModuleType) or depth > _MAX_DEPTH:
        return ""
    if isinstance(value, Mapping):
        settings = {key: _setting(held, depth + 1) for key, held in value.items() if type(held) is not int}
        return str(sorted(f"{stable_text(key)} {setting}" for key, setting in settings.items() if setting))
    if isinstance(value, tuple):
        return str([_setting(part, depth + 1) for part in value])
    if origin_of_module(type(value).__module__) is CodeOrigin.USER and not isinstance(value, enum.Enum):
        members = attributes_of(value)
        return f"{type(value).__name__}{[(name, _setting(members[name], depth + 1)) for name in sorted(members)]}"
    if callable(value):
        return function_name(value)
    if isinstance(value, (*_SCALARS, enum.Enum, np.dtype, types.SimpleNamespace, argparse.Namespace)):
        return stable_text(value)
    return type(value).__name__


def _is_users(function: types.FunctionType) -> bool:
    return origin_of_code(function.__globals__, function.__code__) is CodeOrigin.USER


def _named_by(function: types.FunctionType, code: types.CodeType) -> list[Any]:
    """The callables that `code` names, and the values that it takes from the closure.

    They are sorted by name, since the order of the bytecode differs between versions of Python.
    """
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    found = {}
    for read in _reads(code):
        if read.is_global:
            value = function.__globals__.get(read.name)
        elif read.name in cells:
            value = cell_contents(cells[read.name])
        else:
            continue
        path = read.name
        for step in read.steps:
            if step.is_attribute and isinstance(value, types.ModuleType):
                is_users = origin_of_module(value.__name__) is CodeOrigin.USER
                value = vars(value).get(step.key) if is_users else None
                path = f"{path}{step}"
        if read.is_global and not callable(value):  # Programs change their global values.
            value = None
        found[path] = value
    return [found[path] for path in sorted(found) if found[path] is not None]


def _reads(code: types.CodeType) -> Iterator[Read]:
    yield from summarize_bytecode(code).reads
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _reads(constant)


def _source(code: types.CodeType) -> str:
    """The source without comments, or the bytecode's digest if there is none.

    Decorators are left out, since they list the candidates, and a new candidate must not discard the record.
    """
    with contextlib.suppress(OSError, SyntaxError, IndexError):
        node = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            node.decorator_list = []
            return ast.unparse(node)
    return bytecode_digest(code)
