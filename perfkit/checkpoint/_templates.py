"""What a restore reads into: the state's structure, a place for each array, and the stored leaf that fills it.

`evaluate` turns `like` into a template, by tracing if it is a function. `placements` chooses the shardings.
`match_leaves` pairs the template's leaves with the checkpoint's, so a mismatch is found before anything is read.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend
import numpy as np
from jax.sharding import Mesh

from perfkit import _report
from perfkit._compat import arrays, jaxprs, nnx, safe_compile, tracing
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
    """Its argument is a list of the differences."""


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


def match_leaves(
    template: Template, outline: StateOutline, contents: ItemContents, hint: str | None
) -> dict[int, Names]:
    """The stored path for each position among the template's leaves. One without a path keeps its value."""
    unclaimed = dict(contents.leaves)
    is_plain = any(stored.kind == "unknown" for stored in unclaimed.values())
    pairs, problems = {}, []
    for names, (label, position) in _layout.slots_of(outline).items():
        like = template.leaves[position]
        if names not in unclaimed and is_plain:
            names = (*names, "value")  # As `nnx.state` has it.
        if (stored := unclaimed.pop(names, None)) is None:
            if not (is_plain and _is_filtered_out(like)):
                problems.append(f"{label}: {_describe(like)} here, but not in the checkpoint")
        elif _fits(like, stored):
            pairs[position] = names
        else:
            problems.append(f"{label}: {_describe(like)} here, but {_describe(stored)} in the checkpoint")
    if is_plain:  # Plain Orbax also stores numbers and strings that are static here.
        for _, node in outline.statics:
            if getattr(unclaimed.get(path_names(node.path)), "shape", None) == ():
                del unclaimed[path_names(node.path)]
    problems += [f"{'/'.join(names)}: {_describe(s)} in the checkpoint, but not here" for names, s in unclaimed.items()]
    if problems:
        raise Mismatch([hint, *problems] if hint else problems)
    return pairs


@contextlib.contextmanager
def explaining_mismatch(where: str) -> Iterator[None]:
    try:
        yield
    except Mismatch as mismatch:
        (problems,) = mismatch.args
        rest = [f"and {len(problems) - _MAX_LISTED} more"] if len(problems) > _MAX_LISTED else []
        listed = "\n  ".join([*problems[:_MAX_LISTED], *rest])
        raise CheckpointMismatchError(
            f"The state does not match {where}, so nothing was restored:\n  {listed}\n"
            "Build the model and optimizer as they were saved, or train in another directory."
        ) from None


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


def _is_filtered_out(like: Any) -> bool:
    """Users of plain Orbax leave these out, since it refuses them or since they are static."""
    return isinstance(like, bool | str | bytes) or 0 in getattr(like, "shape", ())


def _describe(leaf: Any) -> str:
    if not hasattr(leaf, "dtype"):
        return f"a Python {type(leaf).__name__}"
    return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"


def _fits(like: Any, stored: StoredLeaf) -> bool:
    if isinstance(like, str | bytes) or stored.dtype in ("str", "bytes"):
        return isinstance(like, str | bytes) and stored.dtype == ("str" if isinstance(like, str) else "bytes")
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
