"""What the kernels share: asking the tuner for a config, and working on any kind of mesh.

A kernel declares a `tuning.Operation`, whose `field_for` lists the configs that suit a call. `config_for` returns the
tuned one or the default.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from perfkit._compat import arrays
from perfkit.fingerprint import unwatched
from perfkit.tuning import Config, EngineOptions, Field, Operation, Site, candidate_of, decide

# Few measurements, because timing a kernel by itself only makes a shortlist.
KERNEL_ENGINE = EngineOptions(timing_warmup_iterations=1, calls_per_round=1, timing_rounds=3)
MASKED_SCORE = -0.7 * float(np.finfo(np.float32).max)  # JAX's score for a masked key, which shows in the residual.


class KernelCall(NamedTuple):
    """A kernel's checked arguments, in the form that its `Operation` takes."""

    operands: tuple[Any, ...]  # Arrays, and None for those that were not passed.
    options: dict[str, Any]  # Static.
    config: Config  # What the caller fixed. If it is empty, the tuner chooses.


def field_of_configs(wanted: Sequence[Config], preferred: Config | None = None) -> Field:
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


def capped(logits: jax.Array, softcap: float) -> jax.Array:
    """`logits`, squeezed smoothly to between `-softcap` and `softcap`."""
    return softcap * jnp.tanh(logits / softcap)


def slope_of_cap(capped_logits: jax.Array, softcap: float) -> jax.Array:
    """The derivative of `capped`, from its result."""
    return 1 - jnp.square(capped_logits / softcap)


def allowed_by_position(queries: int, keys: int, is_causal: bool, window: tuple[int, int] | None) -> jax.Array:
    """The mask of shape `[1, 1, queries, keys]` that `is_causal` and a window amount to."""
    distance = jnp.arange(queries)[:, None] - jnp.arange(keys)[None, :]
    allowed = jnp.ones((queries, keys), bool)
    if is_causal:
        allowed &= distance >= 0
    if window is not None:
        back, ahead = window
        allowed &= (distance <= back) & (distance >= -ahead)
    return allowed[None, None]


def spec_of(array: Any, dimensions: int) -> PartitionSpec:
    """How the first `dimensions` of `array` are sharded, according to its type."""
    return PartitionSpec(*jax.typeof(array).sharding.spec.partitions[:dimensions])


def checked_softcap(softcap: Any) -> float:
    """The option `softcap` as a float. Raises a ValueError unless it is a positive number."""
    if isinstance(softcap, bool) or not isinstance(softcap, numbers.Real) or not 0 < float(softcap) < math.inf:
        raise ValueError(f"softcap={softcap!r} must be a positive, finite Python number, or None for no cap.")
    return float(softcap)


def check_size(name: str, value: Any) -> None:
    """Raise a ValueError unless the option `name` is a positive integer or None."""
    if value is not None and (type(value) is not int or value < 1):
        raise ValueError(f"{name}={value!r} must be a positive integer, or None for the tuned or default one.")
