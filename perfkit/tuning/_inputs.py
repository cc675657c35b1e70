"""The arrays that trials run on, and the surroundings that they run in."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from perfkit._compat import arrays, tracing
from perfkit.distributed import default_device, has_devices, placement_of
from perfkit.state import positional_names
from perfkit.tuning import _sites
from perfkit.tuning._sites import Site


class Inputs(NamedTuple):
    values: list[Any]
    made_up: set[int]  # Positions among the values.
    examples: dict[int, Any]


def made_up_array(like: jax.ShapeDtypeStruct, seed: int, *, is_state: bool = False) -> jax.Array:
    """Seeded normal floats, zero integers or true masks. State is small and positive, as variances must be."""

    def part(index: Any) -> np.ndarray:
        shape = tuple(len(range(*piece.indices(size))) for piece, size in zip(index, whole, strict=True))
        if arrays.is_key(like) or not jnp.issubdtype(like.dtype, jnp.inexact):
            return np.full(shape, like.dtype == bool, np.uint32 if arrays.is_key(like) else like.dtype)
        values = np.random.default_rng([seed, *(piece.start or 0 for piece in index)]).standard_normal(shape, "float32")
        return np.asarray(0.02 * np.abs(values) if is_state else values).astype(like.dtype)

    whole = arrays.physical_shape(like)
    if like.sharding is None:
        made = jax.device_put(part([slice(None)] * len(whole)))
    else:
        made = jax.make_array_from_callback(whole, like.sharding, part)
    if arrays.is_key(like):
        return arrays.wrap_keys(made, like.dtype)
    return arrays.relabel(made, weak_type=like.weak_type, committed=like.sharding is not None)


def for_one_device(site: Site, shards: Mapping[int, int]) -> Site:
    """A kernel's share of a batch that is split over a mesh. `shards` gives the number of parts by number of rows."""
    (args, kwargs), batched = site.arguments(), site.operation.batched
    rows = args[batched[0]].shape[0] if batched else -1
    if rows not in shards:
        return site

    def share(position: int, leaf: Any) -> Any:
        is_split = position in batched and leaf.shape[:1] == (rows,)
        return jax.ShapeDtypeStruct((rows // shards[rows], *leaf.shape[1:]) if is_split else leaf.shape, leaf.dtype)

    shared = tuple(jax.tree.map(functools.partial(share, n), argument) for n, argument in enumerate(args))
    leaves = tuple(jax.tree.leaves((shared, kwargs)))
    return dataclasses.replace(site, leaves=leaves, mesh=jax.sharding.AbstractMesh((), ()))


class Surroundings:
    """What a new thread needs in order to trace and run as the caller would."""

    def __init__(self, site: Site) -> None:
        self._site, self.mesh = site, _local_mesh(site.mesh)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        device = self._site.operation.options.chosen_device()
        with (
            tracing.with_settings(self._site.settings),
            tracing.fresh_trace_caches(),
            contextlib.nullcontext() if device is None else jax.default_device(device),
            contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh),
        ):
            yield

    def inputs(self, values: Sequence[Any] | None, say: Callable[[str], None]) -> Inputs:
        """For each array: its value if it has one, or else an example of its type, or else one that is made up."""
        site = self._site
        examples = _examples(site)
        found = Inputs([], set(), {})
        for n, position in enumerate(site.positions):
            like = site.leaves[position]
            like = like.update(sharding=self._sharding(like.sharding))
            if _is_usable(examples.get(position), like):
                found.examples[n] = self._put(examples[position], like)
            if values and _is_usable(values[n], like):
                found.values.append(self._put(values[n], like))
            elif n in found.examples:
                found.values.append(found.examples[n])
            else:
                found.values.append(made_up_array(like, n))
                found.made_up.add(n)
                if position in examples:
                    say(f"an example is not of the type {like.dtype}{list(like.shape)}, so made-up values stand in")
        return found

    def _put(self, value: Any, like: jax.ShapeDtypeStruct) -> Any:
        return jax.device_put(value, like.sharding or self._sharding(placement_of(value)))

    def _sharding(self, sharding: Any) -> Any:
        if sharding is None:
            return None
        if has_devices(sharding) and sharding.is_fully_addressable and not self._site.axes:
            return sharding
        if not isinstance(sharding, NamedSharding) or (mesh := self.mesh or _local_mesh(sharding.mesh)) is None:
            return None
        return None if self._site.axes and self.mesh is None else NamedSharding(mesh, sharding.spec)


def _local_mesh(mesh: Any) -> Mesh | None:
    """Other ranks may not be searching, so a mesh that spans them gives way to one device under the same names."""
    if isinstance(mesh, Mesh) and not mesh.is_multi_process:
        return mesh
    pairs = zip(mesh.axis_names, mesh.axis_types or (), strict=True)
    kept = {name: kind for name, kind in pairs if kind is not AxisType.Manual}
    devices = np.full((1,) * len(kept), default_device())
    return Mesh(devices, tuple(kept), axis_types=tuple(kept.values())) if kept else None


def _is_usable(value: Any, like: jax.ShapeDtypeStruct) -> bool:
    if not _sites.is_array(value) or isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    aval = arrays.abstract_value(value)
    return (aval.shape, aval.dtype) == (like.shape, like.dtype) and getattr(value, "is_fully_addressable", True)


def _examples(site: Site) -> dict[int, Any]:
    """By position among the leaves."""
    options = site.operation.options
    names = positional_names(site.operation.fn)

    def by_name(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        """However an argument is passed."""
        named = [*((names[n] if n < len(names) else n, arg) for n, arg in enumerate(args)), *sorted(kwargs.items())]
        return [((name, path), leaf) for name, arg in named for path, leaf in jax.tree.leaves_with_path(arg)]

    given = dict(by_name(options.example_args or (), options.example_kws or {}))
    return {position: given[path] for position, (path, _) in enumerate(by_name(*site.arguments())) if path in given}
