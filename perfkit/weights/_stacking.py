"""Going between listed layers, `layers/0/w` and `layers/1/w`, and stacked ones, `layers/w` with one more axis."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from perfkit.errors import CheckpointMismatchError
from perfkit.weights._tensors import Path, Tensor, describe

LAYER_NUMBER = re.compile("[0-9]{1,9}")


def without_an_index(path: Path) -> list[tuple[Path, int, int]]:
    """For each number in `path`: the path without it, its place in the path, and the number."""
    places = [place for place, part in enumerate(path) if LAYER_NUMBER.fullmatch(part)]
    return [(path[:place] + path[place + 1 :], place, int(path[place])) for place in places]


def stacks_in(tensors: Mapping[Path, Tensor]) -> dict[Path, list[Tensor]]:
    """The stacks that listed tensors make: their paths differ in one number, which counts from 0 without a gap.

    A path has two if either number of `layers/0/1/w` could be the layer's.
    """
    lists: dict[tuple[Path, int], dict[int, Tensor]] = collections.defaultdict(dict)
    for path, tensor in tensors.items():
        for shorter, place, index in without_an_index(path):
            lists[shorter, place][index] = tensor
    stacks = collections.defaultdict(list)
    for (path, _), members in lists.items():
        is_alike = len({member.shape for member in members.values()}) == 1
        if is_alike and max(members) == len(members) - 1:
            stacks[path].append(_stacked([members[index] for index in range(len(members))]))
    return dict(stacks)


def _stacked(members: Sequence[Tensor]) -> Tensor:
    first = members[0]
    dtype = _common_dtype([member.dtype for member in members])

    def read() -> np.ndarray:
        layer = first.read()
        stack = np.empty((len(members), *layer.shape), layer.dtype if dtype is None else dtype)
        for index, member in enumerate(members):
            if index:
                layer = member.read()
            is_alike = layer.shape == stack.shape[1:] and (dtype is not None or layer.dtype == stack.dtype)
            if not is_alike:  # A user's function has made them.
                found = describe(layer.shape, layer.dtype)
                raise CheckpointMismatchError(f"{member.label} gives {found}, unlike {first.label}.")
            stack[index] = layer
        return stack

    shape = None if first.shape is None else (len(members), *first.shape)
    return Tensor(tuple(name for member in members for name in member.names), shape, dtype, read)


def _common_dtype(dtypes: Sequence[Any]) -> Any:
    """One that holds all these. If some are floats and some not, it is their names, and nothing loads."""
    if len(set(map(str, dtypes))) == 1:
        return dtypes[0]
    if all(isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return np.dtype(np.float64 if np.float64 in dtypes else np.float32)
    return " and ".join(dict.fromkeys(map(str, dtypes)))


class Slicer:
    """Takes layers out of stacked tensors. It keeps a stack until its last layer, so read them in order."""

    def __init__(self) -> None:
        self._kept: dict[Tensor, np.ndarray] = {}
        self._last_layers: dict[Tensor, int] = {}

    def layer(self, stack: Tensor, index: int) -> Tensor | None:
        """One layer of `stack`, or None if it has too few."""
        if stack.shape is not None and (not stack.shape or index >= stack.shape[0]):
            return None

        self._last_layers[stack] = max(index, self._last_layers.get(stack, 0))

        def read() -> np.ndarray:
            whole = self._kept[stack] if stack in self._kept else stack.read()
            self._kept = {stack: whole} if index < self._last_layers[stack] else {}
            if not whole.ndim or index >= len(whole):  # A user's function has made it.
                raise CheckpointMismatchError(f"{stack.label} gives the shape {whole.shape}, with no layer {index}.")
            return whole[index, ...].copy()

        shape = None if stack.shape is None else stack.shape[1:]
        return Tensor((f"{stack.label}[{index}]",), shape, stack.dtype, read)
