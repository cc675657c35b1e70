"""What the kernels share: asking the tuner for a config, and working on any kind of mesh.

A kernel declares a `tuning.Operation`, whose `field_for` lists the configs that suit a call. `config_for` returns the
tuned one or the default.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from perfkit._compat import arrays
from perfkit.fingerprint import unwatched
from perfkit.tuning import Config, EngineOptions, Field, Operation, Site, candidate_of, decide

ENGINE = EngineOptions(timing_warmup_iterations=1, calls_per_round=1, timing_rounds=3)  # It only makes a shortlist.


def field(wanted: Sequence[Config], preferred: Config | None = None) -> Field:
    """The first is the default. `preferred` is one of them."""
    configs = [config for n, config in enumerate(wanted) if config not in wanted[:n]]
    entrants = [candidate_of(config, position) for position, config in enumerate(configs)]
    return Field(entrants[0], entrants, None if preferred is None else entrants[configs.index(preferred)])


def config_for(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Config:
    with unwatched():
        return decide(Site.of_call(operation, args, kwargs), jax.tree.leaves(args)).config


def offer_site(kernel: Callable[..., Any], operation: Operation, prepare: Callable[..., Any]) -> None:
    """For `ConfigSelectorChain`. `prepare` turns the kernel's arguments into the operation's, and a fixed config."""

    def site(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Site | None:
        tree: Any
        leaves, tree = jax.tree.flatten((args, kwargs))
        positions = [n for n, leaf in enumerate(leaves) if isinstance(leaf, arrays.ARRAY_TYPES)]
        found = []

        def look(*values: Any) -> None:
            given = dict(zip(positions, values, strict=True))
            args, kwargs = tree.unflatten([given.get(n, leaf) for n, leaf in enumerate(leaves)])
            operands, options, config = prepare(*args, **kwargs)
            found.append(None if config else Site.of_call(operation, operands, options))

        jax.eval_shape(look, *(leaves[n] for n in positions))
        return found[0]

    vars(kernel)["_perfkit_site"] = site


def varying_alike(operands: Sequence[Any], others: Sequence[Any] = ()) -> list[Any]:
    """Within `shard_map`, a custom derivative needs operands that all vary over the same axes."""
    varying = [value for value in (*operands, *others) if value is not None and arrays.varies(value)]
    if not varying:
        return list(operands)
    zero = sum(jnp.zeros_like(value, jnp.int32, shape=()) for value in varying)
    return [None if value is None else value + jnp.asarray(zero).astype(value.dtype) for value in operands]


def on_auto_axes(function: Callable[..., Any], operands: Sequence[Any], specs: Callable[[], Any]) -> Any:
    """On Explicit axes, leave the kernel's insides to the compiler. `specs` gives those of its results."""
    meshes = [jax.typeof(operand).sharding.mesh for operand in operands if operand is not None]
    # Beside manual axes, JAX cannot differentiate `auto_axes`.
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes and not mesh.manual_axes), None)) is None:
        return function(*operands)

    def on_mesh(*operands: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            out = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs())
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out)(*operands)

    return jax.jit(on_mesh)(*operands)


def widened(dtype: Any) -> Any:
    """At least float32, also under strict dtype promotion."""
    return dtype if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits > 32 else jnp.dtype(jnp.float32)


def spec_of(array: Any, dimensions: int) -> PartitionSpec:
    return PartitionSpec(*jax.typeof(array).sharding.spec.partitions[:dimensions])


def check_size(name: str, value: Any) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise ValueError(f"{name}={value!r} must be a positive integer, or None for the tuned or default one.")
