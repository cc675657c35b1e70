"""The order in which an array's dimensions lie in a device's memory."""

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
    """Without the tiles and the packing, which suit one dtype only."""
    return None if layout is None else Layout(layout.major_to_minor)


def placement(sharding: Any, layout: Any) -> Any:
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
    producers = {variable: eqn for eqn in jaxpr.eqns for variable in eqn.outvars}
    inner: dict[int, list[tuple[Any, Any]]] = {}

    def given(variable: Any) -> tuple[Any, Any]:
        eqn = None if jaxprs.is_literal(variable) else producers.get(variable)
        if eqn is None:
            return None, None
        params = eqn.params
        index = eqn.outvars.index(variable)
        match eqn.primitive.name:
            case "layout_constraint":
                return given(eqn.invars[0])[0], params["layout"]
            case "sharding_constraint":
                return params["sharding"], params["layout"] or given(eqn.invars[0])[1]
            case "device_put" if isinstance(params["devices"][index], Format):
                return params["devices"][index].sharding, params["devices"][index].layout
            case "device_put":
                return params["devices"][index], given(eqn.invars[index])[1]
            case "jit" if isinstance(params["out_layouts"][index], Layout):
                return params["out_shardings"][index], params["out_layouts"][index]
            case "jit":
                if id(eqn) not in inner:
                    inner[id(eqn)] = of_outputs(params["jaxpr"])
                return inner[id(eqn)][index]
        return None, None

    return [
        (sharding if isinstance(sharding, jax.sharding.Sharding) else None, layout)
        for sharding, layout in map(given, jaxpr.outvars)
    ]
