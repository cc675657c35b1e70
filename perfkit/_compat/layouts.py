"""The order in which an array's dimensions lie in a device's memory.

Throughout, a layout of None means the device's default one.
"""

from typing import Any

import jax
from jax.experimental.layout import Format, Layout

from perfkit._compat import arrays, jaxprs


def of_leaf(leaf: Any) -> Any:
    """The layout that a real or abstract array insists on, or None."""
    if not isinstance(leaf, arrays.ConcreteArray | jax.ShapeDtypeStruct):
        return None
    layout = arrays.custom_layout(leaf)
    if layout is not None and not layout.tiling:
        return order_of(layout)  # The rest is left to the device that gets the array.
    return layout


def order_of(layout: Any) -> Any:
    """The layout without its tiles and packing, which suit one dtype only."""
    if layout is None:
        return None
    return Layout(layout.major_to_minor)


def placement(sharding: Any, layout: Any) -> Any:
    """What `jax.device_put` and `jax.jit` take for a sharding with this layout."""
    return sharding if layout is None else Format(layout, sharding)


def imposed(array: jax.Array, layout: Any) -> jax.Array:
    """A concrete array in that layout, with the same type and placement. None leaves it as it is."""
    if layout is None or arrays.is_key(array) or of_leaf(array) == layout:
        return array
    moved = jax.device_put(array, Format(layout, array.sharding))
    return arrays.relabel(moved, weak_type=array.weak_type, committed=arrays.is_committed(array))


def of_outputs(closed: Any) -> list[tuple[Any, Any]]:
    """For each output of a jaxpr, the sharding and the layout that the code gives it last. Either may be None."""
    jaxpr = jaxprs.open_jaxpr(closed)
    producers = jaxprs.producers_of(jaxpr)
    inner: dict[int, list[tuple[Any, Any]]] = {}

    def given(variable: Any) -> tuple[Any, Any]:
        if jaxprs.is_literal(variable) or variable not in producers:
            return None, None
        eqn = producers[variable]
        params = eqn.params
        index = eqn.outvars.index(variable)
        match eqn.primitive.name:
            case "layout_constraint":
                sharding, _ = given(eqn.invars[0])
                return sharding, params["layout"]
            case "sharding_constraint" if params["layout"]:
                return params["sharding"], params["layout"]
            case "sharding_constraint":
                _, layout = given(eqn.invars[0])
                return params["sharding"], layout
            case "device_put" if isinstance(params["devices"][index], Format):
                return params["devices"][index].sharding, params["devices"][index].layout
            case "device_put":
                _, layout = given(eqn.invars[index])
                return params["devices"][index], layout
            case "jit" if isinstance(params["out_layouts"][index], Layout):
                return params["out_shardings"][index], params["out_layouts"][index]
            case "jit":
                if id(eqn) not in inner:
                    inner[id(eqn)] = of_outputs(params["jaxpr"])
                return inner[id(eqn)][index]
        return None, None

    found = []
    for sharding, layout in map(given, jaxpr.outvars):
        if not isinstance(sharding, jax.sharding.Sharding):
            sharding = None
        found.append((sharding, layout))
    return found
