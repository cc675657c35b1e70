"""One call with one config as a jitted function of its arrays, and the inputs that its trials run on.

`make_runner` gives the function that serves real calls, and `trial_program` the one that a search compiles, which may
also return gradients. A search runs in threads of its own, outside the caller's transformations. `Surroundings`
rebuilds the caller's mesh and settings there, and finds or makes up an array for each input.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh, NamedSharding

from perfkit._compat import arrays, safe_compile, tracing
from perfkit.distributed import default_device, has_devices, placement_of
from perfkit.state import positional_names
from perfkit.tuning import _sites
from perfkit.tuning._candidates import Config
from perfkit.tuning._comparison import is_inexact
from perfkit.tuning._sites import Site


def jit_call(site: Site, config: Config) -> Any:
    """The call with `config`, as a jitted function of its arrays. Its other arguments are fixed."""
    operation = site.operation

    def function(*values: Any) -> Any:
        args, kwargs = site.arguments(values)
        return operation.fn(*args, **kwargs, **config)

    function.__name__ = function.__qualname__ = operation.name
    placed: dict[str, Any] = {}
    if operation.options.in_shardings is not None:
        placed["in_shardings"] = tuple(_shardings(site))
    if operation.options.out_shardings is not None:
        placed["out_shardings"] = operation.options.out_shardings
    return jax.jit(function, **placed)


def _shardings(site: Site) -> list[Any]:
    """Where the options put each array, or None."""
    options = site.operation.options
    args, kwargs = site.arguments()
    if options.in_shardings is None:
        return [options.chosen_device()] * len(site.positions)
    prefix = options.in_shardings
    if isinstance(prefix, list):
        prefix = tuple(prefix)
    tree: Any
    entries, tree = jax.tree.flatten(prefix, is_leaf=lambda entry: entry is None)
    try:
        parts = tree.flatten_up_to(args)
    except ValueError as error:
        raise ValueError(f"in_shardings does not fit the arguments of {site.operation.name}: {error}") from None
    by_leaf = []
    for entry, part in zip(entries, parts, strict=True):
        by_leaf += [entry] * len(jax.tree.leaves(part))
    by_leaf += [None] * len(jax.tree.leaves(kwargs))
    return [by_leaf[position] for position in site.positions]


def place_arrays(site: Site, values: Sequence[Any]) -> list[Any]:
    """`values`, moved to where the options put them."""
    if not site.operation.options.places():
        return list(values)
    pairs = zip(values, _shardings(site), strict=True)
    return [value if where is None else jax.device_put(value, where) for value, where in pairs]


def trace_with_layouts(site: Site, function: Any, values: Sequence[Any]) -> Any:
    """Trace `function`, with the layouts of its inputs left to the compiler if the options ask for that."""
    if not site.operation.engine.find_optimal_layouts_automatically:
        return function.trace(*values)
    formats = tuple(None if arrays.is_key(value) else Format(Layout.AUTO, value.sharding) for value in values)
    abstract = [jax.ShapeDtypeStruct(value.shape, value.dtype, weak_type=value.weak_type) for value in values]
    return jax.jit(function, in_shardings=formats).trace(*abstract)


def laid_out(site: Site, compiled: Any, values: Sequence[Any]) -> list[Any]:
    """`values` in the layouts that the compiler chose for `compiled`, if the options left those to it."""
    if not site.operation.engine.find_optimal_layouts_automatically:
        return list(values)
    formats, _ = compiled.input_formats
    result = []
    for value, wanted in zip(values, formats, strict=True):
        if not arrays.is_key(value) and wanted.layout is not None:
            value = jax.device_put(value, wanted)
        result.append(value)
    return result


def make_runner(site: Site, config: Config) -> Callable[[Sequence[Any]], Any]:
    """A function that runs the call with `config` on its arrays, placed and laid out as in the trials."""
    function = jit_call(site, config)
    compiled: Any = None

    def run(values: Sequence[Any]) -> Any:
        nonlocal compiled
        values = place_arrays(site, values)
        if not (site.operation.engine.find_optimal_layouts_automatically and tracing.can_run_executables()):
            return safe_compile.with_safe_options(function)(*values)
        values = jax.device_put(values)
        if compiled is None:
            compiled = safe_compile.compile_safely(trace_with_layouts(site, function, values).lower())
        return compiled(*laid_out(site, compiled, values))

    return run


def trial_program(site: Site, config: Config, backward: bool, axes: Mapping[Any, int]) -> Any:
    """The jitted function that a search checks and times.

    It returns `{"result": ...}`, and with `backward` also `"gradient"`. `axes` are bound for collectives.
    """
    forward = jit_call(site, config)
    for name, size in axes.items():
        forward = _on_axis(forward, name, size, site.varying)

    def function(*values: Any) -> dict[str, Any]:
        if not backward:
            return {"result": forward(*values)}
        varied = {n: value for n, value in enumerate(values) if is_inexact(value)}

        def floats_of(varied: dict[int, Any]) -> tuple[list[Any], Any]:
            result = forward(*(varied.get(n, value) for n, value in enumerate(values)))
            return list(filter(is_inexact, jax.tree.leaves(result))), result

        floats, pull_back, result = jax.vjp(floats_of, varied, has_aux=True)
        (gradient,) = pull_back([_cotangent(output) for output in floats])
        return {"result": result, "gradient": gradient}

    function.__name__ = function.__qualname__ = site.operation.name
    return jax.jit(function)


def _cotangent(like: jax.Array) -> jax.Array:
    """A cotangent with uneven values, since a constant one has no gradient through a softmax or a norm."""
    position = sum(jax.lax.broadcasted_iota(jnp.int32, like.shape, n) * (n + 1) for n in range(like.ndim))
    return jnp.zeros_like(like) + jnp.asarray((position % 7 - 2.5) / 3).astype(like.dtype)


def _on_axis(function: Callable[..., Any], name: Any, size: int, varying: Sequence[bool]) -> Callable[..., Any]:
    """`function` for every member of a named axis, each with floats of its own, so that a wrong collective shows."""

    def spread(value: Any, varies: bool) -> Any:
        copies = jnp.broadcast_to(value, (size, *value.shape))
        if not (is_inexact(value) and (varies or not any(varying))):
            return copies
        return copies * jnp.linspace(1, 0.5, size).reshape(size, *[1] * value.ndim).astype(value.dtype)

    def on_axis(*values: Any) -> Any:
        return jax.vmap(function, axis_name=name, axis_size=size)(*map(spread, values, varying))

    return on_axis


class TrialInputs(NamedTuple):
    """The arrays that a call's trials run on."""

    values: list[Any]
    made_up: set[int]  # Positions among the values.
    examples: dict[int, Any]  # The user's, by the same positions.


def made_up_array(like: jax.ShapeDtypeStruct, seed: int, *, is_state: bool = False) -> jax.Array:
    """Seeded normal floats, zero integers or true masks, with the type and sharding of `like`.

    With `is_state` floats are small and positive, as variances must be.
    """

    whole = arrays.physical_shape(like)

    def part(index: Any) -> np.ndarray:
        shape = tuple(len(range(*piece.indices(size))) for piece, size in zip(index, whole, strict=True))
        if arrays.is_key(like):
            return np.zeros(shape, np.uint32)
        if not jnp.issubdtype(like.dtype, jnp.inexact):
            return np.full(shape, like.dtype == bool, like.dtype)
        random = np.random.default_rng([seed, *(piece.start or 0 for piece in index)])
        values: np.ndarray = random.standard_normal(shape, "float32")
        if is_state:
            values = 0.02 * np.abs(values)
        return np.asarray(values).astype(like.dtype)

    if like.sharding is None:
        made = jax.device_put(part([slice(None)] * len(whole)))
    else:
        made = jax.make_array_from_callback(whole, like.sharding, part)
    if arrays.is_key(like):
        return arrays.wrap_keys(made, like.dtype)
    return arrays.relabel(made, weak_type=like.weak_type, committed=like.sharding is not None)


def for_one_device(site: Site, shards: Mapping[int, int]) -> Site:
    """The site of one device's share of a kernel's batch, which is split over a mesh.

    `shards` gives the number of parts by the number of rows.
    """
    batched = site.operation.batched
    if not batched:
        return site
    args, kwargs = site.arguments()
    rows = args[batched[0]].shape[0]
    if rows not in shards:
        return site

    def share(position: int, leaf: Any) -> Any:
        shape = leaf.shape
        if position in batched and shape[:1] == (rows,):
            shape = (rows // shards[rows], *shape[1:])
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    shared = tuple(jax.tree.map(functools.partial(share, n), argument) for n, argument in enumerate(args))
    leaves = tuple(jax.tree.leaves((shared, kwargs)))
    return dataclasses.replace(site, leaves=leaves, mesh=jax.sharding.AbstractMesh((), ()))


class Surroundings:
    """What a new thread needs in order to trace and run as the caller would."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self.mesh = _local_mesh(site.mesh)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Apply the caller's settings, device and mesh to this thread, with trace caches of its own."""
        device = self._site.operation.options.chosen_device()
        with contextlib.ExitStack() as stack:
            stack.enter_context(tracing.with_settings(self._site.settings))
            stack.enter_context(tracing.fresh_trace_caches())
            if device is not None:
                stack.enter_context(jax.default_device(device))
            if self.mesh is not None:
                stack.enter_context(jax.set_mesh(self.mesh))
            yield

    def inputs(self, values: Sequence[Any] | None, say: Callable[[str], None]) -> TrialInputs:
        """For each array: its value if it has one, or else an example of its type, or else one that is made up."""
        site = self._site
        examples = _examples(site)
        found = TrialInputs([], set(), {})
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
        sharding = like.sharding
        if sharding is None:
            sharding = self._sharding(placement_of(value))
        return jax.device_put(value, sharding)

    def _sharding(self, sharding: Any) -> Any:
        """The sharding that stands in for `sharding` on this rank's devices, or None."""
        if sharding is None:
            return None
        if has_devices(sharding) and sharding.is_fully_addressable and not self._site.axes:
            return sharding
        if not isinstance(sharding, NamedSharding):
            return None
        if self.mesh is not None:
            return NamedSharding(self.mesh, sharding.spec)
        mesh = _local_mesh(sharding.mesh)
        if mesh is None or self._site.axes:
            return None
        return NamedSharding(mesh, sharding.spec)


def _local_mesh(mesh: Any) -> Mesh | None:
    """A mesh of this rank's devices, without manual axes, or None.

    Other ranks may not be searching, so a mesh that spans them gives way to one device under the same names.
    """
    if isinstance(mesh, Mesh) and not mesh.is_multi_process:
        return mesh
    pairs = zip(mesh.axis_names, mesh.axis_types or (), strict=True)
    kept = {name: kind for name, kind in pairs if kind is not AxisType.Manual}
    if not kept:
        return None
    devices = np.full((1,) * len(kept), default_device())
    return Mesh(devices, tuple(kept), axis_types=tuple(kept.values()))


def _is_usable(value: Any, like: jax.ShapeDtypeStruct) -> bool:
    """Whether `value` is a concrete array of the type `like`, all of it on this rank."""
    if not _sites.is_array(value) or isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    aval = arrays.abstract_value(value)
    return (aval.shape, aval.dtype) == (like.shape, like.dtype) and getattr(value, "is_fully_addressable", True)


def _examples(site: Site) -> dict[int, Any]:
    """The leaves of `example_args` and `example_kws`, by the position among the call's leaves that each stands for."""
    options = site.operation.options
    names = positional_names(site.operation.fn)

    def by_path(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        """Each leaf with a path that is the same however its argument is passed."""
        named: list[tuple[Any, Any]] = [(names[n] if n < len(names) else n, arg) for n, arg in enumerate(args)]
        named += sorted(kwargs.items())
        leaves = []
        for name, argument in named:
            leaves += [((name, path), leaf) for path, leaf in jax.tree.leaves_with_path(argument)]
        return leaves

    given = dict(by_path(options.example_args or (), options.example_kws or {}))
    return {position: given[path] for position, (path, _) in enumerate(by_path(*site.arguments())) if path in given}
