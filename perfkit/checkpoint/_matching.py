"""Pairing the leaves of the state to restore with those in a checkpoint, before anything is read."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from perfkit._compat import arrays
from perfkit.checkpoint import _layout
from perfkit.checkpoint._layout import Contents, Names, Stored
from perfkit.checkpoint._outline import Outline
from perfkit.errors import CheckpointMismatchError
from perfkit.state import Template, path_names

MAX_LISTED = 30


class Mismatch(Exception):
    """Its argument is a list of the differences."""


@contextlib.contextmanager
def explained(where: str) -> Iterator[None]:
    try:
        yield
    except Mismatch as mismatch:
        (problems,) = mismatch.args
        rest = [f"and {len(problems) - MAX_LISTED} more"] if len(problems) > MAX_LISTED else []
        listed = "\n  ".join([*problems[:MAX_LISTED], *rest])
        raise CheckpointMismatchError(
            f"The state does not match {where}, so nothing was restored:\n  {listed}\n"
            "Build the model and optimizer as they were saved, or train in another directory."
        ) from None


def match(template: Template, outline: Outline, contents: Contents, hint: str | None) -> dict[int, Names]:
    """The stored path for each position among the template's leaves. One without a path keeps its value."""
    unclaimed = dict(contents.leaves)
    is_plain = any(stored.kind == "unknown" for stored in unclaimed.values())
    pairs, problems = {}, []
    for names, (label, position) in _layout.slots_of(outline).items():
        like = template.leaves[position]
        if names not in unclaimed and is_plain:
            names = (*names, "value")  # As `nnx.state` has it.
        if (stored := unclaimed.pop(names, None)) is None:
            if not (is_plain and _is_filtered_out(like)):
                problems.append(f"{label}: {_describe(like)} here, but not in the checkpoint")
        elif _fits(like, stored):
            pairs[position] = names
        else:
            problems.append(f"{label}: {_describe(like)} here, but {_describe(stored)} in the checkpoint")
    if is_plain:  # Plain Orbax also stores numbers and strings that are static here.
        for _, node in outline.statics:
            if getattr(unclaimed.get(path_names(node.path)), "shape", None) == ():
                del unclaimed[path_names(node.path)]
    problems += [f"{'/'.join(names)}: {_describe(s)} in the checkpoint, but not here" for names, s in unclaimed.items()]
    if problems:
        raise Mismatch([hint, *problems] if hint else problems)
    return pairs


def _is_filtered_out(like: Any) -> bool:
    """Users of plain Orbax leave these out, since it refuses them or since they are static."""
    return isinstance(like, bool | str | bytes) or 0 in getattr(like, "shape", ())


def _describe(leaf: Any) -> str:
    if not hasattr(leaf, "dtype"):
        return f"a Python {type(leaf).__name__}"
    return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"


def _fits(like: Any, stored: Stored) -> bool:
    if isinstance(like, str | bytes) or stored.dtype in ("str", "bytes"):
        return isinstance(like, str | bytes) and stored.dtype == ("str" if isinstance(like, str) else "bytes")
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
