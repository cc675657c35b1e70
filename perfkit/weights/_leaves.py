"""The leaves of a state that count as weights, with every path that leads to each."""

import sys
from typing import Any, NamedTuple

import numpy as np

from perfkit._compat import arrays, nnx
from perfkit.checkpoint import StateOutline, names_of, other_paths
from perfkit.state import Cell, Level, Position, Template
from perfkit.weights._tensors import Path, join, split


class Leaf(NamedTuple):
    """An array or a Python number of a state."""

    position: int  # Among the template's leaves.
    paths: list[Path]  # Several for a variable that is shared, the first being the one that it is stored under.
    shape: tuple[int, ...]  # That of its bits, if it holds random keys.
    dtype: Any  # None for a Python number.
    is_random: bool  # A key, or the count beside one in NNX.
    name: str  # Its first path, as users write it.


def leaves_of(template: Template) -> list[Leaf]:
    """List a state's weights. Strings and data loaders are left out."""
    outline = StateOutline(template.graph)
    shared = other_paths(outline)
    leaves = []
    for _, node in outline.slots:
        value = template.leaves[node.part.position]
        if isinstance(value, str | bytes | Position):
            continue
        first = names_of(node.path)
        paths = [first, *shared.get(first, ())]
        if _is_linens_box(node.parent):  # Its array is at `kernel/value`, and a file has it as `kernel`.
            first = first[:-1]
            paths.insert(0, first)
        is_random = type(node.parent) is Cell and nnx.is_random_state_type(node.parent.cls)
        shape: tuple[int, ...] = ()
        dtype = getattr(value, "dtype", None)
        if dtype is not None:
            shape = arrays.physical_shape(value)
        if dtype is not None and arrays.is_key(value):
            dtype = np.dtype(np.uint32)
            is_random = True
        leaves.append(Leaf(node.part.position, [split(join(p)) for p in paths], shape, dtype, is_random, join(first)))
    return leaves


def _is_linens_box(part: Any) -> bool:
    meta = sys.modules.get("flax.core.meta")
    return meta is not None and type(part) is Level and issubclass(part.cls, meta.AxisMetadata)
