"""What a restore reads into: the state's structure, and a place for each of its arrays."""

import contextlib
import functools
from typing import Any

import jax
import jax.extend
import numpy as np
from jax.sharding import Mesh

from perfkit import _report
from perfkit._compat import jaxprs, nnx, safe_compile, tracing
from perfkit.checkpoint import _layout
from perfkit.checkpoint._origin import ValueOf
from perfkit.distributed import (
    Sightings,
    check_attached,
    check_mesh,
    check_rules,
    own_shardings,
    recipe_of,
    resolve_rules,
    run_recipe_eagerly,
    trace_recipe,
    using_mesh,
)
from perfkit.state import NeedsValuesError, Recipe, Template, is_traceable


def is_function(like: Any) -> bool:
    """Modules are callable too, and some functions are pytrees."""
    is_wrapper = isinstance(like, functools.partial) or type(like).__name__ == "Partial" or hasattr(like, "__wrapped__")
    return callable(like) and (is_wrapper or not is_traceable(like))


def mesh_for(mesh: Any, rules: Any) -> Mesh | None:
    """The mesh that the caller asks for, if any. Rules alone apply to the current one."""
    if mesh is None and rules is None:
        return None
    if mesh is None and (mesh := tracing.concrete_mesh()) is None:
        raise ValueError(f"rules={rules!r} needs a mesh. Pass mesh=, or call this under jax.set_mesh.")
    check_rules(rules)
    check_attached(check_mesh(mesh).devices.flat, "Making or restoring a state")
    return mesh


def evaluate(like: Any, mesh: Mesh | None) -> tuple[Template, ValueOf, Sightings, Mesh | None]:
    """The template, a way to learn the values that `like` gives, the annotations it applied, and its arrays' mesh."""
    if not is_function(like):
        return *_concrete(_layout.template_of(like)), (), mesh
    return *_evaluate(like, mesh), mesh or tracing.concrete_mesh()  # Where it would have put its arrays.


def placements(template: Template, mesh: Mesh | None, rules: Any, sightings: Sightings) -> list[Any]:
    """A sharding or None for each of the template's leaves."""
    if mesh is None:
        return own_shardings(template.graph, template.leaves)
    with using_mesh(mesh):
        return resolve_rules(template.graph, template.leaves, mesh, rules, sightings)


def _concrete(template: Template) -> tuple[Template, ValueOf]:
    def value_of(position: int, may_compute: bool) -> np.ndarray | None:
        leaf = template.leaves[position]
        return None if isinstance(leaf, jax.ShapeDtypeStruct) else np.asarray(leaf)

    return template, value_of


def _abstract_values(recipe: Recipe, mesh: Mesh | None) -> ValueOf:
    def value_of(position: int, may_compute: bool) -> np.ndarray | None:
        leaf = recipe.template.leaves[position]
        if position not in recipe.positions:
            return np.asarray(leaf)
        output = recipe.positions.index(position)
        if (constant := jaxprs.constant_outputs(recipe.jaxpr)[output]) is not None:
            return np.asarray(constant).astype(leaf.dtype)
        if not may_compute:
            return None
        compute = jax.jit(lambda: jax.extend.core.jaxpr_as_fun(recipe.jaxpr)()[output])  # It drops the weights' part.
        with using_mesh(mesh) if mesh else contextlib.nullcontext():
            return np.asarray(safe_compile.compile_safely(compute.lower())())

    return value_of


def _trace(make: Any) -> Recipe:
    try:
        return recipe_of(make)
    except NeedsValuesError as error:
        if "mesh" not in str(error):
            raise
    with nnx.without_eager_sharding():  # A model with annotations, to be read onto one device.
        return recipe_of(make)


def _evaluate(make: Any, mesh: Mesh | None) -> tuple[Template, ValueOf, Sightings]:
    try:
        recipe, form, sightings = (_trace(make), None, ()) if mesh is None else trace_recipe(make, mesh)
        return recipe.template, _abstract_values(recipe, form), sightings
    except NeedsValuesError as error:
        cause = str(error)
    template = _layout.template_of(make() if mesh is None else run_recipe_eagerly(make, mesh), is_ours=True)
    _report.log.warning(
        "%s had to compute its weights, only for them to be replaced (%s). To resume faster, pass like= a "
        "function that needs no concrete values.",
        getattr(make, "__name__", "The function that makes the state"),
        cause,
    )
    return *_concrete(template), ()
