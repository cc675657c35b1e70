"""Grids of hyperparameters, and the candidates in them."""

import ast
import inspect
import itertools
import math
import random
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from perfkit.state import parameters_of
from perfkit.tuning import _names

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
    return Candidate(position, config, ", ".join(f"{name}={_names.text(config[name])}" for name in sorted(config)))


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
            values = sorted(values, key=_names.text)
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            values = [values]
        grid[name] = values if isinstance(values, range) else listed(f"hyperparams[{name!r}]", values)
        if not grid[name]:
            raise ValueError(f"hyperparams[{name!r}] has no candidates.")
    return grid


def listed(name: str, values: Iterable[Any]) -> tuple[Any, ...]:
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
                f"hyperparams has {name!r}, but {_names.function_name(fn)} takes {', '.join(by_keyword) or 'no names'}."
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
            wanted = _names.text(config[name])
            index = next((n for n, value in enumerate(values) if _names.text(value) == wanted), -1)
        if index < 0:
            return -1
        position = position * len(values) + index
    return position


def config_to_json(config: Config) -> dict[str, str]:
    return {name: _names.text(value) for name, value in config.items()}


def config_from_json(texts: Mapping[str, str]) -> dict[str, Any]:
    """A value that is no Python literal comes back as its description."""

    def value(text: str) -> Any:
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError):
            return text

    return {name: value(text) for name, text in texts.items()}
