"""Going between listed layers, `layers/0/w` and `layers/1/w`, and stacked ones, `layers/w` with one more axis."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from perfkit.errors import CheckpointMismatchError
from perfkit.weights._tensors import Path, Tensor, describe


def without_an_index(path: Path) -> list[tuple[Path, int, int]]:
    """For each number in `path`: the path without it, its place in the path, and the number."""
    places = [place for place, part in enumerate(path) if part.isascii() and part.isdecimal()]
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
        is_alike = len({(member.shape, str(member.dtype)) for member in members.values()}) == 1
        if is_alike and max(members) == len(members) - 1:
            stacks[path].append(_stacked([members[index] for index in range(len(members))]))
    return dict(stacks)


def _stacked(members: Sequence[Tensor]) -> Tensor:
    first = members[0]

    def read() -> np.ndarray:
        layer = first.read()
        stack = np.empty((len(members), *layer.shape), layer.dtype)
        for index, member in enumerate(members):
            if index:
                layer = member.read()
            if (layer.shape, layer.dtype) != (stack.shape[1:], stack.dtype):  # A user's function has made them.
                found = describe(layer.shape, layer.dtype)
                raise CheckpointMismatchError(f"{member.label} gives {found}, unlike {first.label}.")
            stack[index] = layer
        return stack

    shape = None if first.shape is None else (len(members), *first.shape)
    return Tensor(tuple(name for member in members for name in member.names), shape, first.dtype, read)


class Slicer:
    """Takes layers out of stacked tensors. It keeps the last stack, so take all of one before the next."""

    def __init__(self) -> None:
        self._read: Callable[[Tensor], np.ndarray] = functools.lru_cache(maxsize=1)(lambda stack: stack.read())

    def layer(self, stack: Tensor, index: int) -> Tensor | None:
        """One layer of `stack`, or None if it has too few."""
        if stack.shape is not None and (not stack.shape or index >= stack.shape[0]):
            return None

        def read() -> np.ndarray:
            whole = self._read(stack)
            if not whole.ndim or index >= len(whole):  # A user's function has made it.
                raise CheckpointMismatchError(f"{stack.label} gives the shape {whole.shape}, with no layer {index}.")
            return whole[index, ...].copy()

        shape = None if stack.shape is None else stack.shape[1:]
        return Tensor((f"{stack.label}[{index}]",), shape, stack.dtype, read)
