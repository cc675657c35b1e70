"""`shard`, `shard_batch` and `DistributedUtils`."""

import functools
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.layout import with_layout_constraint
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from perfkit._compat import arrays, layouts, tracing
from perfkit.distributed import _meshes, _rules, _shardings, _transfer
from perfkit.distributed._meshes import check_mesh, create_mesh, save_topology
from perfkit.distributed._rules import SPEC_ENTRIES, Rules, resolve_rules, spread_prefix
from perfkit.distributed._shardings import fit_spec
from perfkit.distributed._transfer import is_process_local, put_arrays
from perfkit.state import KINDS, Graph, KeyPath, Kind, Rule, Slot, Walker, as_pytree, parts_of, path_text, unflatten

T = TypeVar("T")


class DistributedUtils:
    """Meshes, and sharding constraints on them."""

    @staticmethod
    def create_mesh(
        axis_dims: Sequence[int],
        axis_names: Sequence[str],
        *,
        devices: Sequence[Any] | None = None,
        topology: str | os.PathLike[str] | None = None,
    ) -> Mesh:
        """A mesh with Auto axes, laid out so that its last axes get the fastest links.

        Args:
            axis_dims: The size of each axis. One may be -1, which takes all remaining devices.
            axis_names: The name of each axis.
            devices: By default those of every process. A mesh that needs fewer takes the first ones.
            topology: Hardware that is not attached: a TPU slice such as `"v5e:2x2"`, or a file from `save_topology`.
                The mesh takes abstract arrays, and `precompile` builds for it with that hardware's compiler.
        """
        return create_mesh(axis_dims, axis_names, devices, topology)

    @staticmethod
    def save_topology(path: str | os.PathLike[str]) -> None:
        """Describe this job's GPUs or TPUs in a file, for `create_mesh(topology=path)` on a machine without them."""
        save_topology(path, jax.devices())

    @staticmethod
    def with_sharding(x: T, mesh: Mesh, partition_spec: Any) -> T:
        """`x` split over `mesh`: a constraint inside a trace, and a transfer outside.

        Args:
            x: An array, a module or a pytree.
            mesh: Its axes may be Auto or Explicit.
            partition_spec: A `PartitionSpec`, or a pytree prefix of them. None leaves a part as it is.
        """
        check_mesh(mesh)
        graph, leaves = _flatten(x)
        shardings: list[Any] = [None] * len(leaves)
        label = functools.partial(_label, "x")
        for path, n, spec in spread_prefix(partition_spec, parts_of(graph), SPEC_ENTRIES, "The spec", label):
            if spec is not None:
                shardings[n] = fit_spec(spec, np.shape(leaves[n]), mesh, label(path))
        return unflatten(graph, place_state(graph, leaves, shardings, "x"))[0]


def shard(state: T, mesh: Mesh, rules: Rules = None) -> T:
    """A copy of `state` whose arrays are placed on `mesh`. Optimizer state follows its parameter.

    Args:
        state: NNX objects, Equinox modules and pytrees, real or abstract.
        mesh: Its axes may be Auto or Explicit.
        rules: `"replicated"`; `"fsdp"`, which splits every array of 65,536 elements or more over the axis named
            `fsdp`, else the first; `(path regex, PartitionSpec)` pairs, of which the first that matches counts;
            or None, which follows the sharding annotations of NNX and Linen.
    """
    graph, leaves = _flatten(state)
    is_real = tracing.is_top_level() and any(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves)
    with _transfer.together(check_mesh(mesh).devices.flat if is_real else ()):
        shardings = resolve_rules(graph, leaves, mesh, rules)
        return unflatten(graph, place_state(graph, leaves, shardings, "state"))[0]


def _flatten(value: Any) -> tuple[Graph, list[Any]]:
    walker = Walker()
    return walker.graph(value, Rule.ATTRIBUTE), walker.arrays


def _label(root: str, path: KeyPath) -> str:
    return root + path_text(path)


def place_state(
    graph: Graph,
    leaves: Sequence[Any],
    shardings: Sequence[Any],
    root: str,
    *,
    is_same_everywhere: bool = False,
    wanted_layouts: Sequence[Any] | None = None,
) -> list[Any]:
    """Copies of the arrays among `leaves` that have a sharding. `root` starts their names in errors.

    Without `wanted_layouts`, each has the layout of its source or its annotation.
    """
    if wanted_layouts is None:
        wanted_layouts = _rules.own_layouts(graph, leaves)
    placed = list(leaves)
    concrete: dict[int, str] = {}
    for path, part in parts_of(graph):
        if type(part) is not Slot or shardings[n := part.position] is None or KINDS[type(leaves[n])] is not Kind.ARRAY:
            continue
        leaf = placed[n] = leaves[n][...] if isinstance(leaves[n], jax.Ref) else leaves[n]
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
            placed[n] = checked(leaf, concrete[n])
    if concrete and not is_same_everywhere:
        _transfer.check_same_on_all_ranks(
            {label: (placed[n], shardings[n]) for n, label in concrete.items()},
            shardings[next(iter(concrete))].device_set,
            "Build it from the same seed and files on every rank. For each rank's own rows, use shard_batch.",
        )
    copies = put_arrays([placed[n] for n in concrete], [shardings[n] for n in concrete])
    for n in reversed(concrete):
        placed[n] = _transfer.in_layout(copies.pop(), wanted_layouts[n])
    return [
        jax.new_ref(new) if isinstance(old, jax.Ref) and new is not old else new
        for old, new in zip(leaves, placed, strict=True)
    ]


def checked(leaf: Any, label: str) -> Any:
    """A concrete array, in a dtype that JAX holds."""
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


def batch_spec(mesh: Mesh) -> PartitionSpec:
    return PartitionSpec(mesh.axis_names[0])


def shard_batch(batch: T, mesh: Mesh, spec: Any = None) -> T:
    """Global arrays made of the rows that each process passes. Scalars are replicated.

    Args:
        batch: An array or a pytree. Leaves that are not arrays stay as they are.
        mesh: Its axes may be Auto or Explicit.
        spec: A `PartitionSpec`, or a pytree prefix of them. By default, rows are split over the mesh's first axis.
    """
    default = batch_spec(check_mesh(mesh))
    batch = as_pytree(batch)
    found, treedef = jax.tree.flatten_with_path(batch)
    if spec is None or isinstance(spec, PartitionSpec):
        specs = [spec] * len(found)
    else:
        walker, label = Walker(), functools.partial(_label, "batch")
        parts = parts_of(walker.graph(batch, Rule.JIT))
        by_path = {path: entry for path, _, entry in spread_prefix(spec, parts, SPEC_ENTRIES, "spec", label)}
        specs = [by_path.get(path) for path, _ in found]
    return jax.tree.unflatten(
        treedef,
        [
            _globalize(leaf, mesh, default if entry is None else entry, path)
            if KINDS[type(leaf)] is Kind.ARRAY
            else leaf
            for (path, leaf), entry in zip(found, specs, strict=True)
        ],
    )


def _globalize(leaf: Any, mesh: Mesh, spec: PartitionSpec, path: KeyPath) -> Any:
    label = _label("batch", path)
    if not tracing.is_top_level():
        return _shardings.constrain(leaf, fit_spec(spec, leaf.shape, mesh, label))
    is_local = is_process_local(leaf)
    sharding, shape = _layout(mesh, spec, leaf.shape, is_local, label)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type)
    _meshes.check_attached(mesh.devices.flat, f"Placing {label}")
    leaf = checked(leaf, label)
    if sharding.is_fully_addressable or not is_local:
        return jax.device_put(leaf, sharding)
    bits = np.asarray(arrays.physical(leaf))
    whole = jax.make_array_from_process_local_data(sharding, bits, (*shape, *bits.shape[len(shape) :]))
    return _transfer.typed_like(leaf, whole)


@functools.lru_cache(maxsize=1024)
def _layout(
    mesh: Mesh, spec: PartitionSpec, shape: tuple[int, ...], is_local: bool, label: str
) -> tuple[NamedSharding, tuple[int, ...]]:
    """The sharding and the global shape of an array of which this process has `shape`."""
    _shardings.check_axes(spec, mesh, label)
    if not is_local or not mesh.is_multi_process:
        return fit_spec(spec, shape, mesh, label), shape
    entries = [_shardings.axes_of(entry) for entry in (*spec.partitions, *[None] * len(shape))][: len(shape)]
    places = [
        dict(zip(mesh.axis_names, at, strict=True))
        for at, device in np.ndenumerate(mesh.devices)
        if device.process_index == jax.process_index()
    ]
    if not places:
        raise ValueError(f"{label} cannot be placed: the mesh has none of this process's devices.")
    local = [len({tuple(place[axis] for axis in axes) for place in places}) for axes in entries]
    sharding = fit_spec(spec, shape, mesh, label, parts=local)
    total = [int(np.prod([mesh.shape[axis] for axis in axes])) for axes in entries]
    return sharding, tuple(
        size // here * everywhere for size, here, everywhere in zip(shape, local, total, strict=True)
    )
