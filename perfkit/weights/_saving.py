"""`perfkit.save_weights` and `perfkit export`: a state, or a step of a run, as one safetensors file."""

import functools
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from perfkit._compat import arrays
from perfkit._text import printable
from perfkit.checkpoint import template_of
from perfkit.distributed import ranks_of, together, without_mesh
from perfkit.errors import CheckpointMismatchError
from perfkit.weights import _naming, _safetensors, _sources
from perfkit.weights._leaves import leaves_of
from perfkit.weights._naming import NameRules
from perfkit.weights._tensors import Tensor, split


def save_weights(state: Any, path: str | os.PathLike[str], *, names: NameRules | None = None) -> None:
    """Write the arrays and numbers of `state` as a safetensors file. A file that is there is replaced atomically.

    If the arrays are split over several processes, each of them calls this, and the first one writes.

    Args:
        state: NNX objects, Equinox modules and pytrees. For a part of an NNX model, pass `nnx.state(model, filter)`.
        path: The file to write.
        names: As in `load_weights`, but without functions. What no rule matches is named by its path, such as
            `"layers/0/kernel"`. A shared variable is written once, unless rules name several of its paths.

    Raises:
        TypeError: An array is abstract, or `state` holds an object that is no pytree.
        ValueError: `state` has no arrays, or a rule has a function.
        CheckpointMismatchError: A rule matches nothing, or two arrays would have one name.
        CheckpointError: The file cannot be written, or the format lacks a dtype.

    Example:
        >>> import safetensors.numpy
        >>> from flax import nnx
        >>> import perfkit
        >>> model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> perfkit.save_weights(model, "model.safetensors", names=[("weight", "kernel", "transpose")])
        >>> sorted((name, array.shape) for name, array in safetensors.numpy.load_file("model.safetensors").items())
        [('bias', (3,)), ('weight', (3, 2))]
    """
    file = _sources.local_file(path, "path")
    rules = _naming.parse_rules(names, is_saving=True)
    template = template_of(state)
    tensors: dict[tuple[str, ...], Tensor] = {}
    devices: set[Any] = set()  # Those of the arrays that no one process holds whole.
    for leaf in leaves_of(template):
        value = _bits_of(template.leaves[leaf.position], leaf.name)
        if _is_spread(value):
            devices |= value.sharding.device_set
        tensor = Tensor((leaf.name,), leaf.shape, value.dtype, functools.partial(_to_host, value))
        for own_path in leaf.paths:
            if tensors.setdefault(own_path, tensor) is not tensor:
                raise ValueError(f"{tensors[own_path].label} and {leaf.name} would load as one path. Rename one.")
    if not tensors:
        raise ValueError("The state holds no arrays or numbers, so there is nothing to save.")

    with together(devices):
        values = _read_all(_naming.names_for(tensors, rules))
        if not devices or jax.process_index() == min(ranks_of(devices)):
            _safetensors.write_file(file, values)


def export_step(directory: Path, file: Path, step: int | None, at: str | None) -> dict[str, Any]:
    """Write a step's arrays, or those below `at`, as a safetensors file. Returns a summary as JSON."""
    source = _sources.open_step(directory, step)
    part = _sources.subtree(source, at)
    first_names: dict[Any, str] = {}
    for name, tensor in part.tensors.items():  # What is shared is written once.
        first_names.setdefault(tensor.read, name)
    values = {name: read() for read, name in first_names.items()}
    _safetensors.write_file(file, values)
    return {
        "file": str(file),
        "source": source.label,
        "tensors": len(values),
        "bytes": sum(value.nbytes for value in values.values()),
        "parts": list(dict.fromkeys(name.partition("/")[0] for name in values)),
    }


def _bits_of(leaf: Any, name: str) -> Any:
    if isinstance(leaf, jax.Ref):
        leaf = leaf[...]
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise TypeError(f"{name} is a {type(leaf).__name__}, which has no data to save.")
    if not isinstance(leaf, jax.Array):
        return np.asarray(leaf)
    if leaf.is_deleted():
        raise ValueError(f"{name} has been deleted. If a step took it as a donation, save what the step returned.")
    return arrays.physical(leaf)


def _is_spread(value: Any) -> bool:
    return isinstance(value, jax.Array) and not value.is_fully_addressable and not value.is_fully_replicated


def _to_host(value: Any) -> np.ndarray:
    if _is_spread(value):
        with without_mesh():
            return multihost_utils.process_allgather(value, tiled=True)
    if isinstance(value, jax.Array):
        value = arrays.alias(value)  # JAX keeps an array's host copy for as long as that array object lives.
    return np.asarray(value)


def _read_all(named: list[tuple[str, Tensor]]) -> dict[str, np.ndarray]:
    """Bring the tensors to the host. Two may have one name only if they are equal, as tied weights are."""
    values: dict[str, np.ndarray] = {}
    owners: dict[Any, tuple[str, Tensor]] = {}
    for name, tensor in named:
        first_name, owner = owners.setdefault(split(name), (name, tensor))
        value = tensor.read()
        if owner is tensor:
            values[name] = value
        elif value.dtype != values[first_name].dtype or not np.array_equal(value, values[first_name], equal_nan=True):
            raise CheckpointMismatchError(
                printable(f"{owner.label} and {tensor.label} differ, but would both be written as {name}.")
            )
    return values
