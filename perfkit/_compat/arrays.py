"""What JAX knows about an array but does not export: its buffers, its commitment and the bits of a key.

Most of these run for each leaf of a state, so they read JAX's attributes directly, and avoid its Python properties.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import array, dispatch, literals
from jax._src.interpreters import pxla
from jax.api_util import shaped_abstractify
from jax.core import ShapedArray, Tracer
from jax.extend.backend import get_default_device
from jax.interpreters.ad import zeros_like_aval

ARRAY_TYPES = (jax.Array, Tracer, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.Ref, literals.TypedNdArray)
HOST_ARRAY_TYPES = (np.ndarray, np.generic, literals.TypedNdArray)
ConcreteArray: Any = array.ArrayImpl
HOST_MEMORY = ("pinned_host", "unpinned_host")


def abstract_value(leaf: Any) -> Any:
    """The type that jit gives `leaf`, which may be a `ShapeDtypeStruct`."""
    return shaped_abstractify(leaf)


def is_plain(aval: Any) -> bool:
    """False for `jax.Ref`s and other types that only `jax.jit` itself can dispatch."""
    return type(aval) is ShapedArray


def varies(leaf: Any) -> bool:
    """Within `shard_map`, whether devices may hold different values."""
    return bool(abstract_value(leaf).mat.varying)


def is_key(leaf: Any) -> bool:
    """Whether it is an array of typed random keys."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def physical(leaf: Any) -> Any:
    """The array that holds `leaf`'s bits. Unlike `jax.random.key_data`, this is not staged by a trace."""
    return getattr(leaf, "_base_array", leaf) if isinstance(leaf, jax.Array) else leaf


def is_committed(leaf: jax.Array) -> bool:
    """Whether the array was placed on its devices explicitly, so that jit may not move it."""
    return physical(leaf)._committed


def custom_layout(leaf: Any) -> Any:
    """The device layout of an array or `ShapeDtypeStruct`, or None if it is the default one."""
    if is_key(leaf):
        return None
    layout = leaf.format.layout
    if layout is None or pxla.is_default_layout(layout, leaf.sharding, abstract_value(leaf)):
        return None
    return layout


def shards(leaf: Any) -> list[Any]:
    """This process's parts of a concrete array. JAX keeps them with the array, and counts them as live arrays."""
    return leaf._arrays


def objects_within(leaf: Any) -> list[Any]:
    """The other array objects that JAX keeps with a concrete array, on its buffers. It alone refers to each, once."""
    vars(leaf).pop("addressable_shards", None)  # A cached list, which would be a second owner.
    found = [shard for shard in leaf._arrays if shard is not leaf]
    if leaf.is_fully_replicated:
        found.append(leaf._fully_replicated_shard())
    return found


def alias_makers() -> list[tuple[Any, str, Callable[..., Any]]]:
    """Where JAX makes a second object on a buffer, each with a way to wrap it so that `mark` gets the arrays."""
    return [
        (dispatch, "_batched_device_put_impl", _marking_device_put),
        (array.ArrayImpl, "addressable_data", _marking_method),
        (array.ArrayImpl, "addressable_shards", _marking_property),
    ]


def _marking_device_put(original: Callable[..., Any], mark: Callable[[Any], None]) -> Callable[..., Any]:
    def put(*sources: Any, copy_semantics: Any, **options: Any) -> Any:
        results = original(*sources, copy_semantics=copy_semantics, **options)
        for source, result, semantics in zip(sources, results, copy_semantics, strict=True):
            may_alias = semantics == dispatch.ArrayCopySemantics.REUSE_INPUT
            if may_alias and type(source) is array.ArrayImpl and result is not source:
                mark(source)
                mark(result)
        return results

    return put


def _marking_method(original: Callable[..., Any], mark: Callable[[Any], None]) -> Callable[..., Any]:
    def method(leaf: Any, *args: Any, **kwargs: Any) -> Any:
        mark(leaf)
        return original(leaf, *args, **kwargs)

    return method


def _marking_property(original: property, mark: Callable[[Any], None]) -> property:
    return property(_marking_method(original.__get__, mark), doc=original.__doc__)


def buffer_addresses(leaf: Any) -> list[int]:
    """Where this process's parts of a concrete array live."""
    if leaf.sharding.num_devices == 1:
        return [leaf.unsafe_buffer_pointer()]
    return [shard.unsafe_buffer_pointer() for shard in leaf._arrays]


def relabel(leaf: Any, *, weak_type: bool, committed: bool) -> jax.Array:
    """An array on the same buffers with another weak type or commitment. Nothing is compiled or copied."""
    if leaf.aval.weak_type == weak_type and leaf._committed == committed:
        return leaf
    return array.ArrayImpl(leaf.aval.update(weak_type=weak_type), leaf.sharding, leaf._arrays, committed=committed)


def alias(leaf: Any) -> jax.Array:
    """Another array object on the same buffers."""
    return array.ArrayImpl(leaf.aval, leaf.sharding, leaf._arrays, committed=leaf._committed, _skip_checks=True)


def revive(deleted: Any, successor: Any) -> None:
    """Make the array object `deleted` stand for `successor`, under every name that it has."""
    if successor.sharding != deleted.sharding:  # The compiler may split an output otherwise than its input.
        successor = jax.device_put(successor, deleted.sharding)
    deleted._replace_with(relabel(successor, weak_type=deleted.aval.weak_type, committed=deleted._committed))


def copies(leaves: list[Any]) -> list[Any]:
    """Arrays placed alike, on new buffers. `device_put` refuses one that spans processes, or makes it a collective."""
    if all(leaf.is_fully_addressable for leaf in leaves):
        return jax.device_put(leaves, may_alias=False)
    parts = jax.device_put([leaf._arrays for leaf in leaves], may_alias=False)
    return [
        array.ArrayImpl(leaf.aval, leaf.sharding, shards, committed=leaf._committed)
        for leaf, shards in zip(leaves, parts, strict=True)
    ]


def zeros(aval: Any, *, like: jax.Array) -> jax.Array:
    """Zeros of exactly the type `aval`, with its Explicit sharding.

    Within `shard_map` the result also varies wherever `like` does.
    """
    return zeros_like_aval(aval) + jax.numpy.zeros_like(like, aval.dtype, shape=())


def as_type(leaf: Any, aval: Any) -> jax.Array:
    """`leaf` with the dtype and Explicit sharding of `aval`. Keys are left as they are."""
    if is_key(aval):
        return leaf
    return zeros_like_aval(aval) + jax.numpy.asarray(leaf).astype(aval.dtype)


def on_equal_sharding(leaf: Any, sharding: Any) -> jax.Array:
    """An array on the same buffers, whose sharding differs only in the types of its mesh's axes."""
    bits = physical(leaf)
    moved = jax.make_array_from_single_device_arrays(bits.shape, sharding, bits._arrays)
    if is_key(leaf):
        return wrap_keys(moved, leaf.dtype)
    return relabel(moved, weak_type=leaf.weak_type, committed=True)


def offloaded(sharding: Any) -> Any:
    """A sharding in host memory, as `jax.memory.Space.Host` gives it. None is the default device."""
    if sharding is None or (isinstance(sharding, jax.NamedSharding) and sharding.mesh.empty):
        sharding = jax.sharding.make_single_device_sharding(get_default_device())
    if sharding.memory_kind in HOST_MEMORY:
        return sharding
    return sharding.with_memory_kind("pinned_host")


def device_order(sharding: Any) -> list[Any]:
    """The sharding's devices, in the order that a program assigns them."""
    return list(sharding._device_assignment)


def wrap_keys(bits: jax.Array, dtype: Any) -> jax.Array:
    """An array of typed keys made of their bits."""
    return jax.random.wrap_key_data(bits, dtype=dtype)


def physical_shape(leaf: Any) -> tuple[int, ...]:
    """The shape of the array that holds `leaf`'s bits."""
    if is_key(leaf):
        return (*leaf.shape, *leaf.dtype._impl.key_shape)
    return tuple(leaf.shape)
