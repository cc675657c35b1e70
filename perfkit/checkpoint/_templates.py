"""What a restore reads into: the state's structure, a place for each array, and the stored leaf that fills it.

`evaluate` turns `like` into a template, by tracing if it is a function. `placements` chooses the shardings.
`match_leaves` pairs the template's leaves with the checkpoint's, so a mismatch is found before anything is read.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np
from jax.sharding import Mesh

from perfkit import _report
from perfkit._compat import arrays, jaxprs, nnx, rebinding, safe_compile, tracing
from perfkit.checkpoint import _layout
from perfkit.checkpoint._layout import ItemContents, Names, StoredLeaf
from perfkit.checkpoint._origin import ValueOf
from perfkit.checkpoint._outline import StateOutline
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
from perfkit.errors import CheckpointMismatchError
from perfkit.state import NeedsValuesError, Recipe, Template, is_traceable, path_names

_MAX_LISTED = 30


class Mismatch(Exception):
    """The state does not match a step. `explaining_mismatch` turns it into the user's error."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__(problems)
        self.problems = problems


class EvaluatedLike(NamedTuple):
    """What `like` gives."""

    template: Template
    value_of: ValueOf  # A way to learn the values of its leaves.
    sightings: Sightings  # The sharding annotations that it applied.
    mesh: Mesh | None  # Where it would have put its arrays.


def evaluate(like: Any, mesh: Mesh | None) -> EvaluatedLike:
    """Find the structure of `like`, a state or a function. A function is only traced, unless it needs values."""
    if not is_function(like):
        template = _layout.template_of(like)
        return EvaluatedLike(template, _concrete_values(template), (), mesh)
    template, value_of, sightings = _evaluate_function(like, mesh)
    if mesh is None:
        mesh = tracing.concrete_mesh()
    return EvaluatedLike(template, value_of, sightings, mesh)


def placements(template: Template, mesh: Mesh | None, rules: Any, sightings: Sightings) -> list[Any]:
    """Choose a sharding, or None, for each of the template's leaves."""
    if mesh is None:
        return own_shardings(template.graph, template.leaves)
    with using_mesh(mesh):
        return resolve_rules(template.graph, template.leaves, mesh, rules, sightings)


def match_leaves(
    template: Template, outline: StateOutline, contents: ItemContents, hint: str | None
) -> dict[int, Names]:
    """Find the stored path for each position among the template's leaves. One without a path keeps its value.

    Raises `Mismatch` with every difference, and with `hint` before them.
    """
    unclaimed = dict(contents.leaves)
    is_plain_orbax = contents.is_plain_orbax
    pairs = {}
    problems = []
    for names, (label, position) in _layout.slots_of(outline).items():
        like = template.leaves[position]
        if names not in unclaimed and is_plain_orbax:
            names = (*names, "value")  # As `nnx.state` has it.
        stored = unclaimed.pop(names, None)
        if stored is None:
            if not (is_plain_orbax and _is_filtered_out(like)):
                problems.append(f"{label}: {_describe(like)} here, but not in the checkpoint")
        elif _fits(like, stored):
            pairs[position] = names
        else:
            problems.append(f"{label}: {_describe(like)} here, but {_describe(stored)} in the checkpoint")
    if is_plain_orbax:  # It also stores numbers and strings that are static here.
        for _, node in outline.statics:
            names = path_names(node.path)
            if names in unclaimed and unclaimed[names].shape == ():
                del unclaimed[names]
    for names, stored in unclaimed.items():
        problems.append(f"{'/'.join(names)}: {_describe(stored)} in the checkpoint, but not here")
    if not problems:
        return pairs
    if hint:
        problems.insert(0, hint)
    raise Mismatch(problems)


@contextlib.contextmanager
def explaining_mismatch(where: str) -> Iterator[None]:
    """Turn a `Mismatch` into a `CheckpointMismatchError`. `where` names the step."""
    try:
        yield
    except Mismatch as mismatch:
        lines = mismatch.problems[:_MAX_LISTED]
        if len(mismatch.problems) > _MAX_LISTED:
            lines.append(f"and {len(mismatch.problems) - _MAX_LISTED} more")
        listed = "\n  ".join(lines)
        raise CheckpointMismatchError(
            f"The state does not match {where}, so nothing was restored:\n  {listed}\n"
            "Build the model and optimizer as they were saved, or train in another directory."
        ) from None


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


def _concrete_values(template: Template) -> ValueOf:
    def value_of(position: int, may_compute: bool) -> np.ndarray | None:
        leaf = template.leaves[position]
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return None
        return np.asarray(leaf)

    return value_of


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


def _evaluate_function(make: Any, mesh: Mesh | None) -> tuple[Template, ValueOf, Sightings]:
    try:
        if mesh is None:
            recipe = _trace(make)
            return recipe.template, _abstract_values(recipe, None), ()
        recipe, traced_mesh, sightings = trace_recipe(make, mesh)
        return recipe.template, _abstract_values(recipe, traced_mesh), sightings
    except NeedsValuesError as error:
        cause = str(error)
    state = make() if mesh is None else run_recipe_eagerly(make, mesh)
    template = _layout.template_of(state, is_ours=True)
    _report.log.warning(
        "%s had to compute its weights, only for them to be replaced (%s). To resume faster, pass like= a "
        "function that needs no concrete values.",
        getattr(make, "__name__", "The function that makes the state"),
        cause,
    )
    return template, _concrete_values(template), ()


def _is_filtered_out(like: Any) -> bool:
    """Whether users of plain Orbax leave such a leaf out, because Orbax refuses it or because it is static."""
    return isinstance(like, bool | str | bytes) or 0 in getattr(like, "shape", ())


def _describe(leaf: Any) -> str:
    if not hasattr(leaf, "dtype"):
        return f"a Python {type(leaf).__name__}"
    return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"


def _fits(like: Any, stored: StoredLeaf) -> bool:
    """Whether a stored leaf can take the place of `like`."""
    if isinstance(like, str):
        return stored.dtype == "str"
    if isinstance(like, bytes):
        return stored.dtype == "bytes"
    if stored.dtype in ("str", "bytes"):
        return False
    if stored.kind == "unknown" and hasattr(like, "dtype") and arrays.is_key(like):
        return (stored.shape, stored.dtype) == (arrays.physical_shape(like), "uint32")
    if stored.shape != getattr(like, "shape", ()):
        return False
    if stored.dtype == str(getattr(like, "dtype", None)):
        return True
    if stored.kind == "key" or (hasattr(like, "dtype") and arrays.is_key(like)):
        return False
    if stored.kind in ("python", "literal"):
        return True
    if not hasattr(like, "dtype") or getattr(like, "weak_type", False):
        # A Python number or weak array takes its dtype from the first step. It must not be narrowed now.
        return stored.kind not in ("jax", "weak") or str(jax.dtypes.canonicalize_dtype(stored.dtype)) == stored.dtype
    # NumPy weights become JAX's in the first step.
    return isinstance(like, np.ndarray | np.generic) and str(jax.dtypes.canonicalize_dtype(like.dtype)) == stored.dtype
