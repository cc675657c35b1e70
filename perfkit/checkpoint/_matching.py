"""Pairing a template's leaves with a checkpoint's, so that a mismatch is found before anything is read.

`match_whole` wants every leaf on both sides. `match_partly` takes those that match, and lists the others.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from perfkit._compat import arrays
from perfkit._text import listed
from perfkit.checkpoint import _layout, _optimizers
from perfkit.checkpoint._layout import POSITION, ItemContents, StoredLeaf
from perfkit.checkpoint._outline import Names, StateOutline
from perfkit.errors import CheckpointMismatchError
from perfkit.state import Position, Template, path_names

_MAX_LISTED = 30
_ADVICE = (
    "Build the model and optimizer as they were saved, pass partial=True to take what matches, or train in another "
    "directory."
)


class Mismatch(Exception):
    """The state does not match a step. `explaining_mismatch` turns it into the user's error."""

    def __init__(self, problems: list[str], advice: str = _ADVICE) -> None:
        super().__init__(problems)
        self.problems = problems
        self.advice = advice


class Match(NamedTuple):
    """Where each of a template's leaves comes from, by its position. One that is not mentioned keeps its value."""

    pairs: dict[int, Names]  # The stored path.
    missing: tuple[int, ...] = ()  # To be initialised.
    casts: tuple[int, ...] = ()  # Those of `pairs` that are stored in another floating type.


@contextlib.contextmanager
def explaining_mismatch(where: str) -> Iterator[None]:
    """Turn a `Mismatch` into a `CheckpointMismatchError`. `where` names the step."""
    try:
        yield
    except Mismatch as mismatch:
        lines = listed(mismatch.problems, _MAX_LISTED, "\n  ")
        raise CheckpointMismatchError(
            f"The state does not match {where}, so nothing was restored:\n  {lines}\n{mismatch.advice}"
        ) from None


def match_whole(
    template: Template, outline: StateOutline, contents: ItemContents, ranks: int, hint: str | None
) -> Match:
    """Find the stored path of each leaf, for a job of so many `ranks`.

    Raises `Mismatch` with every difference, and with `hint` before them.
    """
    unclaimed = dict(contents.leaves)
    is_plain_orbax = contents.is_plain_orbax
    pairs = {}
    problems = []
    for names, (label, position) in _layout.slots_of(outline).items():
        like = template.leaves[position]
        if names not in unclaimed and is_plain_orbax:
            names = (*names, "value")  # As `nnx.state` has it.
        stored = unclaimed.pop(names, None)
        if stored is None:
            if not _was_left_out(like, contents):
                problems.append(f"{label}: {_describe(like)} here, but not in the checkpoint")
        elif _fits(like, stored, ranks):
            pairs[position] = names
        else:
            problems.append(f"{label}: {_describe(like, ranks)} here, but {_describe(stored)} in the checkpoint")
    if is_plain_orbax:  # It also stores numbers and strings that are static here.
        for _, node in outline.statics:
            names = path_names(node.path)
            if names in unclaimed and unclaimed[names].shape == ():
                del unclaimed[names]
    for names, stored in unclaimed.items():
        problems.append(f"{'/'.join(names)}: {_describe(stored)} in the checkpoint, but not here")
    if not problems:
        return Match(pairs)
    if hint:
        problems.insert(0, hint)
    raise Mismatch(problems)


def match_partly(template: Template, outline: StateOutline, contents: ItemContents, ranks: int) -> Match:
    """Find the stored path of each leaf that has one. Raises `Mismatch` if none has, or if one could have two."""
    slots = _layout.slots_of(outline)
    stored_paths = _by_state_path(contents, slots)
    today = _optimizers.optax_states(outline)
    saved = contents.optimizers
    if saved is None:
        saved = _optimizers.guess_states(today, slots, stored_paths)
    optimizers = _optimizers.match_optimizers(today, slots, saved, stored_paths)
    if optimizers.ambiguities:
        advice = "To go on with a fresh optimizer, start a run in another directory from perfkit.load_weights."
        raise Mismatch(optimizers.ambiguities, advice)

    stored_paths |= contents.aliases
    shared = _layout.other_paths(outline)
    moved = set(optimizers.pairs.values())
    pairs = {}
    missing = []
    casts = []
    for names, (_, position) in slots.items():
        like = template.leaves[position]
        source = optimizers.pairs.get(names)
        if source is None and names not in optimizers.decided and names not in moved:
            source = next((path for path in (names, *shared.get(names, ())) if path in stored_paths), None)
        if source is None:
            missing.append(position)
            continue
        stored = contents.leaves[stored_paths[source]]
        if _fits(like, stored, ranks):
            pairs[position] = stored_paths[source]
        elif _can_be_cast(like, stored):
            pairs[position] = stored_paths[source]
            casts.append(position)
        else:
            missing.append(position)

    weights = {position for position, leaf in enumerate(template.leaves) if _is_a_weight(leaf)}
    if not pairs or (weights and weights.isdisjoint(pairs)):
        sides = [f"here: {_paths(slots)}", f"in the checkpoint: {_paths(stored_paths)}"]
        raise Mismatch(["no weight matches", *sides], "This seems to be another run. Train in another directory.")
    return Match(pairs, tuple(missing), tuple(casts))


def describe_match(match: Match, outline: StateOutline, contents: ItemContents) -> str | None:
    """Say what a partial restore took and what it did not. None if it took everything as it was."""
    paths = {position: names for names, (_, position) in _layout.slots_of(outline).items()}
    taken = set(match.pairs.values())
    lists = {
        "Initialised": [paths[position] for position in match.missing],
        "Unused in the checkpoint": [names for names in contents.leaves if names not in taken],
        "Cast to another dtype": [paths[position] for position in match.casts],
    }
    if not any(lists.values()):
        return None
    lists["Restored"] = [paths[position] for position in match.pairs]
    return "".join(f"\n  {title} ({len(found)}): {_paths(found)}" for title, found in lists.items() if found)


def _is_a_weight(leaf: Any) -> bool:
    """Any two runs may have a key, a count or a rate in common."""
    return bool(getattr(leaf, "shape", ())) and jax.dtypes.issubdtype(leaf.dtype, np.inexact)


def _paths(paths: Any) -> str:
    return listed(["/".join(names) for names in paths], _MAX_LISTED)


def _by_state_path(contents: ItemContents, slots: Mapping[Names, Any]) -> dict[Names, Names]:
    """The stored paths, each under the one that it would have in a state. Plain Orbax has `nnx.state`'s "value"."""
    found = {}
    is_plain_orbax = contents.is_plain_orbax
    for names in contents.leaves:
        if is_plain_orbax and names[-1] == "value" and names not in slots:
            found[names[:-1]] = names
        else:
            found[names] = names
    return found


def _was_left_out(like: Any, contents: ItemContents) -> bool:
    """Whether a step of this kind lacks such a leaf, even if its state had one."""
    if isinstance(like, Position):  # To format 1, a module's generator is a static value.
        return like.is_in_a_module and contents.format < 2
    # Users of plain Orbax filter these out, because Orbax refuses them or because they are static.
    return contents.is_plain_orbax and (isinstance(like, bool | str | bytes) or 0 in getattr(like, "shape", ()))


def _describe(leaf: Any, ranks: int = 1) -> str:
    if isinstance(leaf, StoredLeaf) and leaf.dtype == POSITION:
        ranks = len(leaf.literal)
    elif not isinstance(leaf, Position):
        if not hasattr(leaf, "dtype"):
            return f"a Python {type(leaf).__name__}"
        return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"
    if ranks == 1:
        return "a position in the data"
    return f"a position in the data for each of {ranks} processes"


def _can_be_cast(like: Any, stored: StoredLeaf) -> bool:
    if stored.kind in ("key", "literal") or stored.dtype == "str" or stored.shape != getattr(like, "shape", None):
        return False
    return all(jax.dtypes.issubdtype(dtype, np.floating) for dtype in (like.dtype, np.dtype(stored.dtype)))


def _fits(like: Any, stored: StoredLeaf, ranks: int) -> bool:
    """Whether a stored leaf can take the place of `like`."""
    if isinstance(like, Position):
        return stored.dtype == POSITION and len(stored.literal) == ranks
    if isinstance(like, str):
        return stored.dtype == "str"
    if isinstance(like, bytes):
        return stored.dtype == "bytes"
    if stored.dtype in ("str", "bytes", POSITION):
        return False
    if stored.kind == "unknown" and hasattr(like, "dtype") and arrays.is_key(like):
        return (stored.shape, stored.dtype) == (arrays.physical_shape(like), "uint32")
    if stored.shape != getattr(like, "shape", ()):
        return False
    if stored.dtype == str(getattr(like, "dtype", None)):
        return True
    if stored.kind == "key" or (hasattr(like, "dtype") and arrays.is_key(like)):
        return False
    if stored.kind in ("python", "literal"):
        return True
    if not hasattr(like, "dtype") or getattr(like, "weak_type", False):
        # A Python number or weak array takes its dtype from the first step. It must not be narrowed now.
        return stored.kind not in ("jax", "weak") or str(jax.dtypes.canonicalize_dtype(stored.dtype)) == stored.dtype
    # NumPy weights become JAX's in the first step.
    return isinstance(like, np.ndarray | np.generic) and str(jax.dtypes.canonicalize_dtype(like.dtype)) == stored.dtype
