"""Placing states and batches on a mesh: `shard`, `shard_batch` and `DistributedUtils`.

A state is the same on every process, and is copied into its shards. A batch is each process's own rows, which are
joined into global arrays. An abstract array only gets the sharding, and within a trace placing is a constraint.
"""

import functools
import itertools
import math
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.layout import with_layout_constraint
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from perfkit._compat import arrays, layouts, tracing
from perfkit.distributed import _meshes, _rules, _shardings, _transfer
from perfkit.distributed._meshes import check_mesh
from perfkit.distributed._rules import SPEC_ENTRIES, Rules, resolve_rules, spread_prefix
from perfkit.distributed._shardings import fit_spec
from perfkit.distributed._transfer import is_process_local, put_arrays
from perfkit.state import KINDS, Graph, KeyPath, Kind, Rule, Slot, Walker, as_pytree, parts_of, path_text, unflatten

T = TypeVar("T")


class DistributedUtils:
    """Make meshes, and impose shardings on them. All methods are static.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax.sharding import PartitionSpec as P
        >>> from perfkit import DistributedUtils
        >>> mesh = DistributedUtils.create_mesh((2, 2), ("data", "model"))
        >>> dict(mesh.shape)
        {'data': 2, 'model': 2}
        >>> x = DistributedUtils.with_sharding(jnp.ones((8, 6)), mesh, P("data", "model"))
        >>> x.addressable_shards[0].data.shape
        (4, 3)
    """

    @staticmethod
    def create_mesh(
        axis_dims: Sequence[int],
        axis_names: Sequence[str],
        *,
        devices: Sequence[Any] | None = None,
        topology: str | os.PathLike[str] | None = None,
    ) -> Mesh:
        """Make a mesh with Auto axes, laid out so that its last axes get the fastest links.

        Args:
            axis_dims: The size of each axis. One may be -1, which takes all remaining devices.
            axis_names: The name of each axis.
            devices: By default those of every process. A mesh that needs fewer takes the first ones.
            topology: Hardware that is not attached: a TPU slice such as `"v5e:2x2"`, or a file from `save_topology`.
                The mesh takes abstract arrays, and `precompile` builds for it with that hardware's compiler.

        Returns:
            A `jax.sharding.Mesh`.

        Raises:
            TypeError: The sizes are not integers, or the names not strings.
            ValueError: The sizes do not fit the names or the devices, the topology is unknown, or both `devices` and
                `topology` are given.
            ImportError: The topology is a TPU's, and libtpu is not installed.
            RuntimeError: This JAX, or its plugins, cannot read the topology's file.
        """
        return _meshes.create_mesh(axis_dims, axis_names, devices, topology)

    @staticmethod
    def save_topology(path: str | os.PathLike[str]) -> None:
        """Describe this job's GPUs or TPUs in a file, for `create_mesh(topology=path)` on a machine without them.

        Args:
            path: The file to write.

        Raises:
            RuntimeError: JAX runs on the CPU, or is too old to save a topology.
        """
        _meshes.save_topology(path, jax.devices())

    @staticmethod
    def with_sharding(x: T, mesh: Mesh, partition_spec: Any) -> T:
        """Split `x` over `mesh`: a constraint inside a trace, and a transfer outside.

        Args:
            x: An array, a module or a pytree.
            mesh: Its axes may be Auto or Explicit.
            partition_spec: A `PartitionSpec`, or a pytree prefix of them. None leaves a part as it is.

        Returns:
            A copy of `x` with those shardings.

        Raises:
            TypeError: `mesh` is not a mesh, or an entry is not a `PartitionSpec`.
            ValueError: A spec does not fit its array or the mesh, or the prefix does not fit `x`.
            RankError: The processes of a job pass different values.
        """
        check_mesh(mesh)
        graph, leaves = _flatten(x)
        shardings: list[Any] = [None] * len(leaves)
        label = functools.partial(_label, "x")
        for path, position, spec in spread_prefix(partition_spec, parts_of(graph), SPEC_ENTRIES, "The spec", label):
            if spec is not None:
                shardings[position] = fit_spec(spec, np.shape(leaves[position]), mesh, label(path))
        placed, _ = unflatten(graph, place_state(graph, leaves, shardings, "x"))
        return placed


def shard(state: T, mesh: Mesh, rules: Rules = None) -> T:
    """Place the arrays of a model, an optimizer or a whole training state on a mesh.

    Optimizer state follows its parameter. In a job of several processes, each passes the same values.

    Args:
        state: NNX objects, Equinox modules and pytrees, real or abstract.
        mesh: Its axes may be Auto or Explicit.
        rules: `"replicated"`; `"fsdp"`, which splits every array of 65,536 elements or more over the axis named
            `fsdp`, else the first; `(path regex, PartitionSpec)` pairs, of which the first that matches counts;
            or None, which follows the sharding annotations of NNX and Linen.

    Returns:
        A copy of `state` that shares no memory with it.

    Raises:
        TypeError: `mesh` is not a mesh, or a rule is not a pair of a pattern and a spec.
        ValueError: A rule matches no array, or a spec does not fit its array or the mesh.
        RankError: The processes of a job pass different states, or one of them fails.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax.sharding import PartitionSpec as P
        >>> import perfkit
        >>> mesh = perfkit.DistributedUtils.create_mesh((2,), ("model",))
        >>> state = {"kernel": jnp.ones((4, 6)), "bias": jnp.ones(6)}
        >>> state = perfkit.shard(state, mesh, [("kernel", P(None, "model"))])
        >>> state["kernel"].addressable_shards[0].data.shape
        (4, 3)
        >>> state["bias"].is_fully_replicated
        True
    """
    graph, leaves = _flatten(state)
    is_real = tracing.is_top_level() and any(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves)
    check_mesh(mesh)
    with _transfer.together(mesh.devices.flat if is_real else ()):
        shardings = resolve_rules(graph, leaves, mesh, rules)
        placed, _ = unflatten(graph, place_state(graph, leaves, shardings, "state"))
        return placed


def shard_batch(batch: T, mesh: Mesh, spec: Any = None) -> T:
    """Place a batch on a mesh. In a job of several processes, each passes its own rows.

    Args:
        batch: An array or a pytree. Leaves that are not arrays stay as they are, and scalars are replicated.
        mesh: Its axes may be Auto or Explicit.
        spec: A `PartitionSpec`, or a pytree prefix of them. By default, rows are split over the mesh's first axis.

    Returns:
        The batch, with global arrays that are made of the rows of all processes.

    Raises:
        TypeError: `mesh` is not a mesh, or an array has a dtype that JAX cannot hold.
        ValueError: A spec does not fit its array or the mesh, or integers would overflow without `jax_enable_x64`.

    Example:
        >>> import numpy as np
        >>> import perfkit
        >>> mesh = perfkit.DistributedUtils.create_mesh((4,), ("data",))
        >>> batch = perfkit.shard_batch({"tokens": np.zeros((8, 16), np.int32)}, mesh)
        >>> batch["tokens"].addressable_shards[0].data.shape
        (2, 16)
    """
    default = batch_spec(check_mesh(mesh))
    batch = as_pytree(batch)
    found, treedef = jax.tree.flatten_with_path(batch)
    if spec is None or isinstance(spec, PartitionSpec):
        specs = [spec] * len(found)
    else:
        parts = parts_of(Walker().graph(batch, Rule.JIT))
        label = functools.partial(_label, "batch")
        by_path = {path: entry for path, _, entry in spread_prefix(spec, parts, SPEC_ENTRIES, "spec", label)}
        specs = [by_path.get(path) for path, _ in found]
    placed = []
    for (path, leaf), entry in zip(found, specs, strict=True):
        if KINDS[type(leaf)] is Kind.ARRAY:
            leaf = _global_array(leaf, mesh, default if entry is None else entry, path)
        placed.append(leaf)
    return jax.tree.unflatten(treedef, placed)


def batch_spec(mesh: Mesh) -> PartitionSpec:
    """How a batch is split by default: its rows over the mesh's first axis."""
    return PartitionSpec(mesh.axis_names[0])


def place_state(
    graph: Graph,
    leaves: Sequence[Any],
    shardings: Sequence[Any],
    root: str,
    *,
    is_same_everywhere: bool = False,
    wanted_layouts: Sequence[Any] | None = None,
) -> list[Any]:
    """`leaves`, with each array that has a sharding replaced by a copy in that sharding.

    Args:
        graph: The structure of the state.
        leaves: Its flat leaves: real, abstract or traced arrays, and Python values.
        shardings: One for each leaf. None leaves it as it is.
        root: What errors call the state.
        is_same_everywhere: Skip the check that all ranks hold the same values.
        wanted_layouts: One for each leaf. By default each has the layout of its source or its annotation.
    """
    if wanted_layouts is None:
        wanted_layouts = _rules.own_layouts(graph, leaves)
    placed = list(leaves)
    concrete: dict[int, str] = {}  # The labels of the real arrays, by position. They are moved together below.
    for path, part in parts_of(graph):
        if type(part) is not Slot:
            continue
        n = part.position
        leaf = leaves[n]
        if shardings[n] is None or KINDS[type(leaf)] is not Kind.ARRAY:
            continue
        if isinstance(leaf, jax.Ref):
            leaf = leaf[...]
        if isinstance(leaf, jax.ShapeDtypeStruct):
            where = layouts.placement(shardings[n], wanted_layouts[n])
            placed[n] = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where, weak_type=leaf.weak_type)
        elif not tracing.is_top_level():
            placed[n] = _shardings.constrain(leaf, shardings[n])
            if wanted_layouts[n] is not None:
                placed[n] = with_layout_constraint(placed[n], wanted_layouts[n])
        else:
            concrete[n] = _label(root, path)
            _meshes.check_attached(shardings[n].device_set, f"Placing {concrete[n]}")
            placed[n] = in_jax_dtype(leaf, concrete[n])

    if concrete and not is_same_everywhere:
        _transfer.check_same_on_all_ranks(
            {label: (placed[n], shardings[n]) for n, label in concrete.items()},
            shardings[next(iter(concrete))].device_set,
            "Build it from the same seed and files on every rank. For each rank's own rows, use shard_batch.",
        )
    copies = put_arrays([placed[n] for n in concrete], [shardings[n] for n in concrete])
    for n in reversed(concrete):
        placed[n] = _transfer.in_layout(copies.pop(), wanted_layouts[n])

    for n, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Ref) and placed[n] is not leaf:
            placed[n] = jax.new_ref(placed[n])
    return placed


def _flatten(value: Any) -> tuple[Graph, list[Any]]:
    walker = Walker()
    return walker.graph(value, Rule.ATTRIBUTE), walker.arrays


def _label(root: str, path: KeyPath) -> str:
    return root + path_text(path)


def in_jax_dtype(leaf: Any, label: str) -> Any:
    """A concrete array in a dtype that JAX holds, or an error if it is deleted or its integers would not fit."""
    if isinstance(leaf, jax.Array):
        if leaf.is_deleted():
            raise ValueError(f"{label} has been deleted. If a step took it as a donation, use what the step returned.")
        return leaf
    host = np.asarray(leaf)
    if not (host.dtype == bool or jax.dtypes.issubdtype(host.dtype, np.number)):
        raise TypeError(f"{label} has the dtype {host.dtype}, which JAX cannot put on a device.")
    narrow = host.astype(jax.dtypes.canonicalize_dtype(host.dtype), copy=False)
    if narrow is not host and host.dtype.kind in "iu" and not np.array_equal(narrow, host):
        raise ValueError(f"{label} holds {host.dtype} values that {narrow.dtype} cannot. Enable jax_enable_x64.")
    return narrow


def _global_array(leaf: Any, mesh: Mesh, spec: PartitionSpec, path: KeyPath) -> Any:
    """One array of a batch on the mesh, joined with the other processes' parts of it."""
    label = _label("batch", path)
    if not tracing.is_top_level():
        return _shardings.constrain(leaf, fit_spec(spec, leaf.shape, mesh, label))
    is_local = is_process_local(leaf)
    sharding, shape = _global_sharding_and_shape(mesh, spec, leaf.shape, is_local, label)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type)
    _meshes.check_attached(mesh.devices.flat, f"Placing {label}")
    leaf = in_jax_dtype(leaf, label)
    if sharding.is_fully_addressable or not is_local:
        return jax.device_put(leaf, sharding)
    bits = np.asarray(arrays.physical(leaf))
    whole = jax.make_array_from_process_local_data(sharding, bits, (*shape, *bits.shape[len(shape) :]))
    return _transfer.typed_like(leaf, whole)


@functools.lru_cache(maxsize=1024)
def _global_sharding_and_shape(
    mesh: Mesh, spec: PartitionSpec, shape: tuple[int, ...], is_local: bool, label: str
) -> tuple[NamedSharding, tuple[int, ...]]:
    """The sharding and the global shape of an array of which this process has `shape`."""
    _shardings.check_axes(spec, mesh, label)
    if not is_local or not mesh.is_multi_process:
        return fit_spec(spec, shape, mesh, label), shape

    coordinates = []  # Of this process's devices in the mesh, by axis name.
    for index, device in np.ndenumerate(mesh.devices):
        if device.process_index == jax.process_index():
            coordinates.append(dict(zip(mesh.axis_names, index, strict=True)))
    if not coordinates:
        raise ValueError(f"{label} cannot be placed: the mesh has none of this process's devices.")

    local_pieces = []
    global_shape = []
    entries = itertools.chain(spec.partitions, itertools.repeat(None))
    for size, entry in zip(shape, entries, strict=False):
        axes = _shardings.axes_of(entry)
        held = set()
        for coordinate in coordinates:
            held.add(tuple(coordinate[axis] for axis in axes))
        local_pieces.append(len(held))
        global_shape.append(size // len(held) * math.prod(mesh.shape[axis] for axis in axes))
    return fit_spec(spec, shape, mesh, label, parts=local_pieces), tuple(global_shape)
