"""One gradient, in the form that the model's framework gives it."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from perfkit.memory import _operations
from perfkit.state import Call, Rule, Walker, is_inexact_array, unflatten


def once(loss_fn: Callable[..., Any], wrt: Any, has_aux: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The loss, its gradient by argument 0, and the auxiliary output or None."""
    if not args:
        raise TypeError("The model, which is what gets differentiated, must be passed by position.")

    def loss_and_aux(model: Any, rest: Any) -> tuple[Any, Any]:
        return split_result(loss_fn(model, *rest[0], **rest[1]), has_aux)

    model, rest, flax = args[0], (args[1:], kwargs), sys.modules.get("flax.nnx")
    if flax and has_nnx_objects(model):
        by = flax.DiffState(0, flax.Param if wrt is None else wrt)
        (loss, aux), gradients = flax.value_and_grad(loss_and_aux, argnums=by, has_aux=True)(model, rest)
        if not jax.tree.leaves(gradients):
            raise ValueError(f"Argument 0 has no variable to differentiate that wrt={by.filter!r} selects.")
        return loss, gradients, aux

    leaves, treedef = jax.tree.flatten(model)
    mask = _select(model, wrt)

    def of_chosen(chosen: list[Any], rest: Any) -> tuple[Any, Any]:
        merged = [new if is_chosen else old for new, old, is_chosen in zip(chosen, leaves, mask, strict=True)]
        return loss_and_aux(jax.tree.unflatten(treedef, merged), rest)

    transform = flax.value_and_grad if flax and has_nnx_objects(rest) else jax.value_and_grad
    chosen = [leaf if is_chosen else None for leaf, is_chosen in zip(leaves, mask, strict=True)]
    (loss, aux), gradients = transform(of_chosen, has_aux=True)(chosen, rest)
    return loss, jax.tree.unflatten(treedef, gradients), aux


def layout(wrt: Any, call: Call) -> tuple[Any, list[int]]:
    """The gradient's pytree structure, and for each of its leaves the position of the array that it belongs to."""

    @jax.custom_vjp
    def echo(arrays: list[Any]) -> jax.Array:
        """Its gradient by each array is that array, which shows where the framework puts it."""
        return jnp.zeros(())

    echo.defvjp(lambda arrays: (jnp.zeros(()), arrays), lambda arrays, _: (arrays,))
    positions = [position for position, array in enumerate(call.arrays) if is_inexact_array(array)]

    def loss(model: Any) -> jax.Array:
        walker = Walker()
        walker.graph(model, Rule.ATTRIBUTE)
        return echo(list(filter(is_inexact_array, walker.arrays)))

    def gradient(*given: Any) -> Any:
        by_position = dict(zip(positions, given, strict=True))
        arrays = [by_position.get(position, array) for position, array in enumerate(call.arrays)]
        (args, _), _ = unflatten(call.graph, arrays)
        return once(loss, wrt, False, args[:1], {})[1]

    traced, shapes = jax.make_jaxpr(gradient, return_shape=True)(*[call.arrays[position] for position in positions])
    listing = _operations.listing_of(traced, opens_remat=False)
    origins = dict(zip(listing.inputs, positions, strict=True))
    for operation in listing.operations:
        if operation.inputs and operation.inputs[0] in origins:
            origins[operation.outputs[0]] = origins[operation.inputs[0]]
    return jax.tree.structure(shapes), [origins[output] for output in listing.outputs]


def split_result(result: Any, has_aux: bool) -> tuple[Any, Any]:
    """The loss, and the auxiliary output or None."""
    if not has_aux:
        return result, None
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"With has_aux=True the loss function must return (loss, aux), not a {type(result).__name__}.")
    return result[0], result[1]


def has_nnx_objects(value: Any) -> bool:
    walker = Walker()
    walker.graph(value, Rule.ATTRIBUTE)
    return bool(walker.objects)


def _select(model: Any, wrt: Any) -> list[bool]:
    def choose(spec: Any, part: Any) -> Any:
        if not (isinstance(spec, bool) or (callable(spec) and not isinstance(spec, type))):
            raise TypeError(f"For a model that is not NNX, wrt must be made of bools and predicates, not {spec!r}.")
        return jax.tree.map(lambda leaf: is_inexact_array(leaf) and bool(spec(leaf) if callable(spec) else spec), part)

    mask = jax.tree.leaves(jax.tree.map(choose, True if wrt is None else wrt, model))
    if not any(mask):
        raise ValueError(
            "Argument 0 has no floating-point array to differentiate" + ("." if wrt is None else " that wrt selects.")
        )
    return mask
