"""What the kernels share: asking the tuner for a config, and working on any kind of mesh.

A kernel declares a `tuning.Operation`, whose `field_for` lists the configs that suit a call. `config_for` returns the
tuned one or the default.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from perfkit._compat import arrays
from perfkit.fingerprint import unwatched
from perfkit.tuning import Config, EngineOptions, Field, Operation, Site, candidate_of, decide

# Few measurements, because timing a kernel by itself only makes a shortlist.
ENGINE = EngineOptions(timing_warmup_iterations=1, calls_per_round=1, timing_rounds=3)


class KernelCall(NamedTuple):
    """A kernel's checked arguments, in the form that its `Operation` takes."""

    operands: tuple[Any, ...]  # Arrays, and None for those that were not passed.
    options: dict[str, Any]  # Static.
    config: Config  # What the caller fixed. If it is empty, the tuner chooses.


def field(wanted: Sequence[Config], preferred: Config | None = None) -> Field:
    """The tuner's field of these configs, without repeats. The first is the default. `preferred` is one of them."""
    configs = [config for n, config in enumerate(wanted) if config not in wanted[:n]]
    candidates = [candidate_of(config, position) for position, config in enumerate(configs)]
    preferred_candidate = None
    if preferred is not None:
        preferred_candidate = candidates[configs.index(preferred)]
    return Field(candidates[0], candidates, preferred_candidate)


def config_for(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Config:
    """The tuned config for this call, or the default."""
    with unwatched():
        return decide(Site.of_call(operation, args, kwargs), jax.tree.leaves(args)).config


def offer_site(kernel: Callable[..., Any], operation: Operation, prepare: Callable[..., KernelCall]) -> None:
    """Let `ConfigSelectorChain` find the `Site` of a call of `kernel`, which is None if the caller fixed the config."""

    def site(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Site | None:
        tree: Any
        leaves, tree = jax.tree.flatten((args, kwargs))
        positions = [n for n, leaf in enumerate(leaves) if isinstance(leaf, arrays.ARRAY_TYPES)]
        found = None

        def prepare_abstractly(*values: Any) -> None:
            nonlocal found
            given = dict(zip(positions, values, strict=True))
            args, kwargs = tree.unflatten([given.get(n, leaf) for n, leaf in enumerate(leaves)])
            operands, options, config = prepare(*args, **kwargs)
            if not config:
                found = Site.of_call(operation, operands, options)

        jax.eval_shape(prepare_abstractly, *(leaves[n] for n in positions))
        return found

    vars(kernel)["_perfkit_site"] = site


def varying_alike(operands: Sequence[Any], others: Sequence[Any] = ()) -> list[Any]:
    """`operands`, each made to vary over all mesh axes that any of them or of `others` varies over.

    Within `shard_map`, a custom derivative needs that.
    """
    varying = [value for value in (*operands, *others) if value is not None and arrays.varies(value)]
    if not varying:
        return list(operands)
    zero = sum(jnp.zeros_like(value, jnp.int32, shape=()) for value in varying)

    def add_zero(value: Any) -> Any:
        if value is None:
            return None
        return value + jnp.asarray(zero).astype(value.dtype)

    return [add_zero(value) for value in operands]


def on_auto_axes(function: Callable[..., Any], operands: Sequence[Any], specs: Callable[[], Any]) -> Any:
    """Call `function`, leaving its sharding to the compiler even on Explicit axes.

    `specs` returns the `PartitionSpec`s of its results, and is only called on such axes.
    """
    meshes = [jax.typeof(operand).sharding.mesh for operand in operands if operand is not None]
    # Beside manual axes, JAX cannot differentiate `auto_axes`.
    explicit_meshes = [mesh for mesh in meshes if mesh.explicit_axes and not mesh.manual_axes]
    if not explicit_meshes:
        return function(*operands)
    mesh = explicit_meshes[0]

    def on_mesh(*operands: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            out = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs())
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out)(*operands)

    return jax.jit(on_mesh)(*operands)


def widened(dtype: Any) -> Any:
    """The dtype to accumulate in: at least float32, also under strict dtype promotion."""
    if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits > 32:
        return dtype
    return jnp.dtype(jnp.float32)


def spec_of(array: Any, dimensions: int) -> PartitionSpec:
    """How the first `dimensions` of `array` are sharded, according to its type."""
    return PartitionSpec(*jax.typeof(array).sharding.spec.partitions[:dimensions])


def check_size(name: str, value: Any) -> None:
    """Raise a ValueError unless the option `name` is a positive integer or None."""
    if value is not None and (type(value) is not int or value < 1):
        raise ValueError(f"{name}={value!r} must be a positive integer, or None for the tuned or default one.")
