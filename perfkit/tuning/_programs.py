"""One call with one config as a jitted function of its arrays: for use, and for trials."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Format, Layout

from perfkit._compat import arrays, safe_compile, tracing
from perfkit.tuning import _sites
from perfkit.tuning._comparison import is_inexact
from perfkit.tuning._grid import Config
from perfkit.tuning._sites import Site


def jitted(site: Site, config: Config) -> Any:
    operation = site.operation

    def function(*values: Any) -> Any:
        args, kwargs = site.arguments(values)
        return operation.fn(*args, **kwargs, **config)

    function.__name__ = function.__qualname__ = operation.name
    placed: dict[str, Any] = {}
    if operation.options.in_shardings is not None:
        placed["in_shardings"] = tuple(shardings(site))
    if operation.options.out_shardings is not None:
        placed["out_shardings"] = operation.options.out_shardings
    return jax.jit(function, **placed)


def shardings(site: Site) -> list[Any]:
    """Where the options put each array, or None."""
    options, (args, kwargs) = site.operation.options, site.arguments()
    if options.in_shardings is None:
        return [options.chosen_device()] * len(site.positions)
    prefix = tuple(options.in_shardings) if isinstance(options.in_shardings, list) else options.in_shardings
    tree: Any
    entries, tree = jax.tree.flatten(prefix, is_leaf=lambda entry: entry is None)
    try:
        parts = tree.flatten_up_to(args)
    except ValueError as error:
        raise ValueError(f"in_shardings does not fit the arguments of {site.operation.name}: {error}") from None
    by_leaf = [entry for entry, part in zip(entries, parts, strict=True) for _ in jax.tree.leaves(part)]
    by_leaf += [None] * len(jax.tree.leaves(kwargs))
    return [by_leaf[position] for position in site.positions]


def placed(site: Site, values: Sequence[Any]) -> list[Any]:
    if not site.operation.options.places():
        return list(values)
    pairs = zip(values, shardings(site), strict=True)
    return [value if where is None else jax.device_put(value, where) for value, where in pairs]


def trace(site: Site, function: Any, values: Sequence[Any]) -> Any:
    """With layouts left to the compiler, if the options ask for that."""
    if not site.operation.engine.find_optimal_layouts_automatically:
        return function.trace(*values)
    formats = tuple(None if arrays.is_key(value) else Format(Layout.AUTO, value.sharding) for value in values)
    abstract = [jax.ShapeDtypeStruct(value.shape, value.dtype, weak_type=value.weak_type) for value in values]
    return jax.jit(function, in_shardings=formats).trace(*abstract)


def laid_out(site: Site, compiled: Any, values: Sequence[Any]) -> list[Any]:
    if not site.operation.engine.find_optimal_layouts_automatically:
        return list(values)
    pairs = zip(values, compiled.input_formats[0], strict=True)
    return [v if arrays.is_key(v) or where.layout is None else jax.device_put(v, where) for v, where in pairs]


def runner(site: Site, config: Config) -> Callable[[Sequence[Any]], Any]:
    """Runs what was timed."""
    function, compiled = jitted(site, config), list[Any]()

    def run(values: Sequence[Any]) -> Any:
        values = placed(site, values)
        if not (site.operation.engine.find_optimal_layouts_automatically and tracing.can_run_executables()):
            return safe_compile.with_safe_options(function)(*values)
        values = jax.device_put(values)
        if not compiled:
            compiled.append(safe_compile.compile_safely(trace(site, function, values).lower()))
        return compiled[0](*laid_out(site, compiled[0], values))

    return run


def bind(site: Site, config: Config) -> Any:
    """A jitted function of the call's own arguments. Where those are all arrays, it is a plain `jax.jit`."""
    operation, options = site.operation, site.operation.options
    is_plain = options.device is None and not operation.engine.find_optimal_layouts_automatically
    if is_plain and len(site.positions) == len(site.leaves) and not (options.in_shardings and site.arguments()[1]):
        given = {"in_shardings": options.in_shardings, "out_shardings": options.out_shardings}
        placement = {name: value for name, value in given.items() if value is not None}
        return safe_compile.safe_jit(functools.partial(operation.fn, **config), **placement)

    @functools.lru_cache(maxsize=operation.engine.cache_size_limit, typed=True)
    def runner_for(tree: Any, *leaves: Any) -> Callable[[Sequence[Any]], Any]:
        return runner(Site.of(operation, tree, leaves), config)

    @functools.wraps(operation.fn)
    def bound(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        described = [_sites.describe(leaf) if _sites.is_array(leaf) else leaf for leaf in leaves]
        return runner_for(tree, *described)(list(filter(_sites.is_array, leaves)))

    return bound


def trial(site: Site, config: Config, backward: bool, axes: Mapping[Any, int]) -> Any:
    """Gives `{"result": ...}`, and with `backward` also `"gradient"`. `axes` are bound for collectives."""
    forward = jitted(site, config)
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
        return {"result": result, "gradient": pull_back(list(map(_cotangent, floats)))[0]}

    function.__name__ = function.__qualname__ = site.operation.name
    return jax.jit(function)


def _cotangent(like: jax.Array) -> jax.Array:
    """Uneven, since a constant one has no gradient through a softmax or a norm."""
    position = sum(jax.lax.broadcasted_iota(jnp.int32, like.shape, n) * (n + 1) for n in range(like.ndim))
    return jnp.zeros_like(like) + jnp.asarray((position % 7 - 2.5) / 3).astype(like.dtype)


def _on_axis(function: Callable[..., Any], name: Any, size: int, varying: Sequence[bool]) -> Callable[..., Any]:
    """Every member of the axis, each with floats of its own, so that a wrong collective shows."""

    def spread(value: Any, varies: bool) -> Any:
        copies = jnp.broadcast_to(value, (size, *value.shape))
        if not (is_inexact(value) and (varies or not any(varying))):
            return copies
        return copies * jnp.linspace(1, 0.5, size).reshape(size, *[1] * value.ndim).astype(value.dtype)

    return lambda *values: jax.vmap(function, axis_name=name, axis_size=size)(*map(spread, values, varying))
