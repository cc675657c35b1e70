"""Giving each leaf of a state its tensor, before any is read, and checking and casting a tensor when it is."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from perfkit._report import log
from perfkit._text import listed, printable
from perfkit.errors import CheckpointMismatchError
from perfkit.weights import _naming
from perfkit.weights._leaves import Leaf
from perfkit.weights._naming import Named, NameRule
from perfkit.weights._sources import Source
from perfkit.weights._stacking import Slicer, stacks_in, without_an_index
from perfkit.weights._tensors import Path, Tensor, describe, join, suggest

_MAX_LISTED = 20


class Load(NamedTuple):
    """A leaf and its tensor. A shared leaf has several if the source has it under several of its paths."""

    leaf: Leaf
    tensors: list[Tensor]

    def read(self) -> np.ndarray:
        """Read the leaf's value, in its dtype. Raises `CheckpointMismatchError` if the data shows that it is unfit."""
        first, *others = self.tensors
        value = self._read(first)
        for other in others:
            if not np.array_equal(value, self._read(other), equal_nan=True):
                raise CheckpointMismatchError(
                    f"{self.leaf.name} is one shared variable here, but {first.label} and {other.label} differ."
                )
        return value

    def _read(self, tensor: Tensor) -> np.ndarray:
        leaf = self.leaf
        value = tensor.read()
        if value.shape != leaf.shape or not _can_cast(value.dtype, leaf.dtype):
            raise CheckpointMismatchError(_difference(leaf, tensor._replace(shape=value.shape, dtype=value.dtype)))
        if leaf.dtype is None or value.dtype == leaf.dtype:
            return value
        with np.errstate(over="ignore"):
            result = value.astype(leaf.dtype)
        if _has_overflowed(value, result):
            raise CheckpointMismatchError(
                f"{tensor.label} has values that the {leaf.dtype} of {leaf.name} cannot hold."
            )
        return result


class Matching(NamedTuple):
    """The result of `match_tensors`."""

    loads: list[Load]  # In the order to read them in.
    missing: list[Leaf]
    unused: list[str]  # The source's names.


class _Offer(NamedTuple):
    """A tensor for a path, and where in the source it comes from."""

    tensor: Tensor
    origins: list[Path]
    layer: int | None = None  # If it is a part of a stacked one.


class _Offers:
    """Finds the tensor for a path: the one of that path, a stack of listed ones, or a layer of a stacked one."""

    def __init__(self, named: Mapping[Path, Named]) -> None:
        self._tensors = {path: tensor for path, (tensor, _) in named.items()}
        self._stacks = stacks_in(self._tensors)
        self._members = collections.defaultdict(list)
        for path, tensor in self._tensors.items():
            for shorter, _, _ in without_an_index(path):
                self._members[shorter, tensor.label].append(path)
        self._slicer = Slicer()

    def find(self, path: Path, shape: tuple[int, ...]) -> _Offer | None:
        if path in self._tensors:
            return _Offer(self._tensors[path], [path])
        offers = []
        for stack in self._stacks.get(path, ()):
            offers.append(_Offer(stack, [member for name in stack.names for member in self._members[path, name]]))
        for shorter, _, index in without_an_index(path):
            layer = self._slicer.layer(self._tensors[shorter], index) if shorter in self._tensors else None
            if layer is not None:
                offers.append(_Offer(layer, [shorter], index))
        fitting = [offer for offer in offers if offer.tensor.shape in (shape, None)]
        if len(fitting) > 1:
            labels = " or ".join(offer.tensor.label for offer in fitting)
            raise CheckpointMismatchError(f"{join(path)} could be {labels}. Say which with names=.")
        return next(iter(fitting or offers), None)


def match_tensors(leaves: Sequence[Leaf], source: Source, rules: Sequence[NameRule], *, is_partial: bool) -> Matching:
    """Find each leaf's tensor. Raises `CheckpointMismatchError` with every difference that is not allowed."""
    named = _naming.paths_for(source.tensors, rules, source.label)
    offers = _Offers(named)
    taken: list[tuple[Leaf, list[_Offer]]] = []
    missing = []
    reached: set[Path] = set()
    problems: list[tuple[Leaf, Tensor | None]] = []
    for leaf in leaves:
        found = list(filter(None, (offers.find(path, leaf.shape) for path in leaf.paths)))
        reached.update(origin for offer in found for origin in offer.origins)
        unfit = [offer.tensor for offer in found if offer.tensor.shape not in (leaf.shape, None)]
        for offer in found:
            _check_dtype(leaf, offer.tensor, source.label)
        if unfit and is_partial:
            log.warning("%s. It is initialised instead.", printable(_difference(leaf, unfit[0])))
        if unfit and not is_partial:
            problems.append((leaf, unfit[0]))
        elif found and not unfit:
            taken.append((leaf, found))
        elif is_partial or leaf.is_random:
            missing.append(leaf)
        else:
            problems.append((leaf, None))

    _naming.check_paths_exist(named, reached, [leaf.name for leaf in leaves])
    has_weights = any(map(_is_a_weight, leaves))
    is_foreign = not any(_is_a_weight(leaf) or not has_weights for leaf, _ in taken)
    if is_foreign and not problems:
        problems = [(leaf, None) for leaf in missing if not leaf.is_random]
    unused = _unused(source, named, [offer for _, found in taken for offer in found])
    if problems:
        raise _mismatch(problems, unused, source.label)
    order = {path: number for number, path in enumerate(named)}
    taken.sort(key=lambda entry: order[entry[1][0].origins[0]])
    loads = []
    for leaf, found in taken:
        distinct = {offer.tensor.read: offer.tensor for offer in found}
        loads.append(Load(leaf, list(distinct.values())))
    return Matching(loads, missing, unused)


def _is_a_weight(leaf: Leaf) -> bool:
    """Any two models may have a key or a count in common."""
    return bool(leaf.shape) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _check_dtype(leaf: Leaf, tensor: Tensor, label: str) -> None:
    """Even with `partial`, which must not replace quantized weights by random ones."""
    if not _can_cast(tensor.dtype, leaf.dtype):
        cause = "Only floats are cast to floats, and integers to integers"
        if isinstance(tensor.dtype, str):
            cause = "Floats of 8 bits or fewer cannot be read, nor layers of mixed kinds stacked"
        raise CheckpointMismatchError(
            printable(
                f"{_difference(leaf, tensor)} in {label}. {cause}. If the weights are quantized, convert them first."
            )
        )


def _unused(source: Source, named: Mapping[Path, Named], offers: Sequence[_Offer]) -> list[str]:
    """The source's names that no leaf takes. Of a stack that is taken in part, the other layers."""
    layers = collections.defaultdict(set)  # By `read`, which the names of a shared array have in common.
    for offer in offers:
        for origin in offer.origins:
            layers[source.tensors[named[origin].tensor.label].read].add(offer.layer)
    unused = []
    for name, tensor in source.tensors.items():
        if tensor.read not in layers:
            unused.append(name)
        elif None not in layers[tensor.read] and tensor.shape and 0 not in tensor.shape:
            unused += [f"{name}[{index}]" for index in range(tensor.shape[0]) if index not in layers[tensor.read]]
    return unused


def _mismatch(
    problems: Sequence[tuple[Leaf, Tensor | None]], unused: Sequence[str], label: str
) -> CheckpointMismatchError:
    lines = []
    for leaf, tensor in problems[:_MAX_LISTED]:
        if tensor is None:
            lines.append(f"{leaf.name}: {_type_of(leaf)} here, but not in the source{suggest(leaf.name, unused)}")
        else:
            lines.append(_difference(leaf, tensor))
    if len(problems) > _MAX_LISTED:
        lines.append(f"and {len(problems) - _MAX_LISTED} more")
    text = "\n  ".join(map(printable, lines))
    mentioned = {name for _, tensor in problems if tensor is not None for name in tensor.names}
    others = [name for name in unused if name not in mentioned]
    if others:
        text += f"\nUnused in the source: {listed(others, _MAX_LISTED)}"
    first = problems[0][0].name
    deeper = [name for name in unused if name.replace(".", "/").endswith(f"/{first}")]
    if deeper:
        part = min(deeper, key=len)[: -len(first) - 1]
        text += "\n" + printable(f'The source has such paths within "{part}".')
    return CheckpointMismatchError(
        f"The state does not match {label}, so nothing was loaded:\n  {text}\n"
        "Pick a part of the source with at=, map its names with names=, or initialise what it lacks with partial=True."
    )


def _difference(leaf: Leaf, tensor: Tensor) -> str:
    text = f"{leaf.name}: {_type_of(leaf)} here, but {tensor.label} gives {describe(tensor.shape, tensor.dtype)}"
    if tensor.shape is not None and tensor.shape != leaf.shape and tensor.shape[::-1] == leaf.shape:
        return f'{text} (add or remove "transpose" in its rule)'
    return text


def _type_of(leaf: Leaf) -> str:
    if leaf.dtype is None:
        return "a Python number"
    return describe(leaf.shape, leaf.dtype)


def _can_cast(dtype: Any, wanted: Any) -> bool:
    """Whether both are of one family. None is a dtype that is not known yet, or a Python number's."""
    if isinstance(dtype, str):  # The name of one that safetensors cannot give NumPy.
        return False
    if dtype is None or wanted is None:
        return True
    families = jnp.floating, jnp.integer, jnp.complexfloating, jnp.bool_
    return any(jnp.issubdtype(dtype, family) and jnp.issubdtype(wanted, family) for family in families)


def _has_overflowed(value: np.ndarray, result: np.ndarray) -> bool:
    if jnp.issubdtype(value.dtype, jnp.integer):
        return not np.array_equal(value, result)
    if float(jnp.finfo(result.dtype).max) >= float(jnp.finfo(value.dtype).max) or np.isfinite(result).all():
        return False
    return bool((np.isfinite(value) & ~np.isfinite(result)).any())
