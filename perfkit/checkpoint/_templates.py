"""What a restore reads into: the state's structure, a place for each array, and values for what a checkpoint lacks.

`evaluate` turns `like` into a template, by tracing if it is a function. `placements` chooses the shardings.
`initial_leaves` computes some of the leaves as `like` would, and none of the others.
"""

import contextlib
import contextvars
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np
from jax.sharding import Mesh

from perfkit._compat import jaxprs, nnx, rebinding, safe_compile, tracing
from perfkit.checkpoint import _layout
from perfkit.checkpoint._origin import ValueOf
from perfkit.distributed import (
    Sightings,
    check_attached,
    check_mesh,
    check_rules,
    make_leaves,
    own_shardings,
    recipe_of,
    resolve_rules,
    run_recipe_eagerly,
    trace_recipe,
    using_mesh,
)
from perfkit.state import NeedsValuesError, Recipe, Template, is_traceable

_is_restoring = contextvars.ContextVar("is evaluating for a restore", default=False)


class EvaluatedLike(NamedTuple):
    """What `like` gives."""

    recipe: Recipe  # That of a real state has no jaxpr.
    value_of: ValueOf  # A way to learn the values of its leaves.
    sightings: Sightings  # The sharding annotations that it applied.
    mesh: Mesh | None  # Where it would have put its arrays.
    traced_mesh: Mesh | None  # The same, with the axis types that it was traced under.
    eager_cause: str | None = None  # Why a function had to be run, and not just traced.

    @property
    def template(self) -> Template:
        return self.recipe.template

    def is_abstract(self, position: int) -> bool:
        """Whether that leaf has no value, and no way to get one."""
        leaf = self.template.leaves[position]
        return isinstance(leaf, jax.ShapeDtypeStruct) and position not in self.recipe.positions


def evaluate(like: Any, mesh: Mesh | None) -> EvaluatedLike:
    """Find the structure of `like`, a state or a function. A function is only traced, unless it needs values."""
    if not is_function(like):
        return _evaluate_state(_layout.template_of(like), mesh)
    try:
        if mesh is None:
            recipe = _trace(like)
            current = tracing.concrete_mesh()
            return EvaluatedLike(recipe, _abstract_values(recipe, None), (), current, current)
        recipe, traced_mesh, sightings = trace_recipe(like, mesh)
        return EvaluatedLike(recipe, _abstract_values(recipe, traced_mesh), sightings, mesh, traced_mesh)
    except NeedsValuesError as error:
        cause = str(error)
    state = like() if mesh is None else run_recipe_eagerly(like, mesh)
    template = _layout.template_of(state, is_ours=True)
    return _evaluate_state(template, mesh or tracing.concrete_mesh())._replace(eager_cause=cause)


def evaluate_for_restore(like: Any, mesh: Mesh | None) -> EvaluatedLike:
    """As `evaluate`, where a checkpoint is to give the values."""
    token = _is_restoring.set(True)
    try:
        return evaluate(like, mesh)
    finally:
        _is_restoring.reset(token)


def is_traced_for_restore() -> bool:
    """Whether the running code is being traced only to find the structure that a checkpoint is read into."""
    return _is_restoring.get() and not tracing.is_top_level()


def initial_leaves(like: EvaluatedLike, shardings: Mapping[int, Any]) -> dict[int, Any]:
    """The values that `like` gives the leaves at the positions in `shardings`, each placed as that says."""
    if not shardings:
        return {}
    leaves = make_leaves(like.recipe, shardings, like.traced_mesh)
    return {position: leaves[position] for position in shardings}


def placements(template: Template, mesh: Mesh | None, rules: Any, sightings: Sightings) -> list[Any]:
    """Choose a sharding, or None, for each of the template's leaves."""
    if mesh is None:
        return own_shardings(template.graph, template.leaves)
    with using_mesh(mesh):
        return resolve_rules(template.graph, template.leaves, mesh, rules, sightings)


def is_function(like: Any) -> bool:
    """Whether `like` makes a state, as opposed to being one. Modules are callable, and some functions are pytrees."""
    is_wrapper = isinstance(like, functools.partial) or type(like).__name__ == "Partial" or hasattr(like, "__wrapped__")
    return callable(like) and (is_wrapper or not is_traceable(like))


def mesh_for(mesh: Any, rules: Any) -> Mesh | None:
    """The mesh that the caller asks for, if any. Rules alone apply to the current one."""
    if mesh is None and rules is None:
        return None
    if mesh is None:
        mesh = tracing.concrete_mesh()
    if mesh is None:
        raise ValueError(f"rules={rules!r} needs a mesh. Pass mesh=, or call this under jax.set_mesh.")
    check_rules(rules)
    check_attached(check_mesh(mesh).devices.flat, "Making or restoring a state")
    return mesh


def _evaluate_state(template: Template, mesh: Mesh | None) -> EvaluatedLike:
    def value_of(position: int, may_compute: bool) -> np.ndarray | None:
        leaf = template.leaves[position]
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return None
        return np.asarray(leaf)

    return EvaluatedLike(Recipe(template, None, []), value_of, (), mesh, mesh)


def _abstract_values(recipe: Recipe, mesh: Mesh | None) -> ValueOf:
    def value_of(position: int, may_compute: bool) -> np.ndarray | None:
        leaf = recipe.template.leaves[position]
        if position not in recipe.positions:
            return np.asarray(leaf)
        output = recipe.positions.index(position)
        constant = jaxprs.constant_outputs(recipe.jaxpr)[output]
        if constant is not None:
            return np.asarray(constant).astype(leaf.dtype)
        if not may_compute:
            return None
        # Under jit, all that this one output does not need is dropped, so no weights are computed.
        compute = jax.jit(lambda: jax.extend.core.jaxpr_as_fun(recipe.jaxpr)()[output])
        context = using_mesh(mesh) if mesh else contextlib.nullcontext()
        with context:
            traced = compute.trace()
            rebinding.check_same_types(recipe.jaxpr, traced.jaxpr)
            compiled = safe_compile.compile_safely(traced.lower())
            return np.asarray(compiled())

    return value_of


def _trace(make: Any) -> Recipe:
    try:
        return recipe_of(make)
    except NeedsValuesError as error:
        if "mesh" not in str(error):
            raise
    with nnx.without_eager_sharding():  # A model with annotations, to be read onto one device.
        return recipe_of(make)
